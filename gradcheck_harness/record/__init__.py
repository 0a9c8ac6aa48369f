"""Recording a training run: digests, snapshots, and the steps that a run delivers."""
