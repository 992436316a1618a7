"""The RxR paper's baseline agent, and its training."""

AGENT_FILE = "agent.safetensors"
