"""`gradcheck hunt`: checking random stacks, and grouping their failures by cause."""
