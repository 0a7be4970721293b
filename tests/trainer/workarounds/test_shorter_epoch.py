from tests.harness import checkpoint_at, needs_lightning, rates


@needs_lightning("2.5")
def test_stock_lightning_trains_the_epoch_again():
    assert len(rates(batches=4, max_epochs=1, ckpt=checkpoint_at(5, batches=8, max_epochs=1))) == 4
