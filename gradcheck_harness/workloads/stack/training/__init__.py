"""The training loop over a stack of layers. Reproducers are cut from this source."""
