"""Examples into rows: the plan, made from lengths alone, and the gather."""
