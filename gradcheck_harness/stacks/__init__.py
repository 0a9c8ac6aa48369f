"""The layers: Transformer Engine's, plain torch ones, and the user's own."""
