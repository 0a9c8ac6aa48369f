"""The training script for Megatron's wheel, which has the whole training loop but no script."""

from gradcheck_harness.workloads.megatron.releases import require_supported


def main() -> None:
    """Train the model that the flags on the command line describe."""
    from megatron.core import __version__

    require_supported(__version__)
    from gradcheck_harness.workloads.megatron.running.training import train

    train()


if __name__ == "__main__":
    main()
