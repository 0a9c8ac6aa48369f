"""What trains. Each workload hands tensors to a recorder, and judges nothing."""
