"""Room-Across-Room on navigation graphs: its data, sampler, metrics, grounding and agent."""

BASELINES = ("random-walk", "random-heading", "oracle-first-step")
