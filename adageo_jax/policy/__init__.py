"""Policy inference, which maps frames and an instruction to actions."""
