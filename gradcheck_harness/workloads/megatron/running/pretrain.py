"""The training script for a Megatron that has the training loop but no script, like a wheel."""

from gradcheck_harness.workloads.megatron.releases import require_supported


def main() -> None:
    """Train the model that the flags on the command line describe."""
    from megatron.core import __version__

    require_supported(__version__)
    from gradcheck_harness.workloads.megatron.running.training import train

    train()


if __name__ == "__main__":
    main()
