"""The callback from a Hydra config, with one of our schedules or any other scheduler.

python with_hydra.py
python with_hydra.py schedule=step_lr rule.peak=3e-3
"""

import hydra
from digits import Classifier, loaders
from hydra.utils import instantiate
from lightning.pytorch import Trainer


@hydra.main(config_path="hydra_configs", config_name="train", version_base="1.3")
def main(config):
    train, val, _ = loaders()
    trainer = Trainer(**config.trainer, callbacks=[instantiate(config.rule)])
    trainer.fit(Classifier(), train, val)
    print(f"The last update used {trainer.callback_metrics['lr']:.6g}")


if __name__ == "__main__":
    main()
