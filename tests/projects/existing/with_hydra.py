"""Knows nothing of orchestration."""

import logging

import hydra


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    for epoch in range(1, config.epochs + 1):
        logging.getLogger(__name__).info("val_loss=%s", config.model.x * config.optimizer.lr / epoch)


if __name__ == "__main__":
    main()
