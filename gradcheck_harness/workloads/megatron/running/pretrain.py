"""The training script for Megatron's wheel, which has the whole training loop but no script."""

import sys

from gradcheck_harness.workloads.megatron.releases import require_supported


def main() -> None:
    """Train the model that the flags on the command line describe."""
    # Megatron wants transformers only for tokenizers that no checked job uses, and importing it
    # takes half of a run's time. Mamba's package cannot do without it.
    if not any(word.startswith("--hybrid-") for word in sys.argv):
        sys.modules.setdefault("transformers", None)  # type: ignore[arg-type]
    from megatron.core import __version__

    require_supported(__version__)
    from gradcheck_harness.workloads.megatron.running.training import train

    train()


if __name__ == "__main__":
    main()
