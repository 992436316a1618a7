"""The PyTorch baseline: the authors' computation per step or sample, without their overhead."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend
from torch.utils.flop_counter import FlopCounterMode

from adageo_jax.bench import timing, torch_vggt
from adageo_jax.bench.timing import TimingConfig, log_timing, measure_latency_ms
from adageo_jax.bench.torch_qwen import Qwen, resize_frame
from adageo_jax.bench.torch_vggt import Geometry, StreamingGeometry
from adageo_jax.bench.torch_weights import create_random_tensor
from adageo_jax.bench.workload import WINDOW_FRAME_COUNT, Workload
from adageo_jax.core.errors import RunError
from adageo_jax.core.memory_usage import get_peak_mib

META = torch.device("meta")


class BaselineTrainer:
    """Trains with bfloat16 weights and gradients, and fused AdamW on float32 master weights."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        frame_count = workload.micro_batch * WINDOW_FRAME_COUNT
        frames = timing.generate_random_frames(*workload.frame)
        self.qwen = Qwen(workload, device)
        self.geometry = workload.vggt and Geometry(workload, frame_count, device)
        self.frames = [self.qwen.preprocess(next(frames)) for _ in range(frame_count)]
        self.weights = self.qwen.start_training()
        if self.geometry:
            self.weights += _enable_fusion_gradients(self.geometry)
        self.master_weights = [weight.detach().float() for weight in self.weights]
        for weight in self.weights + self.master_weights:
            weight.grad = torch.zeros_like(weight)
        self.optimizer = torch.optim.AdamW(self.master_weights, lr=2e-5, fused=True)
        self.update_weights()  # allocates the optimizer state

    def accumulate_gradients(self) -> None:
        if self.geometry:
            _run_geometry_microbatch(self.geometry)
        loss = self.qwen.compute_loss(self.frames)
        loss.backward()
        if not loss.isfinite():
            raise RunError("the baseline's loss is non-finite")

    @torch.no_grad()
    def update_weights(self) -> None:
        gradients: Any = [weight.grad for weight in self.weights]
        master_gradients: Any = [master.grad for master in self.master_weights]
        torch._foreach_copy_(master_gradients, gradients)
        torch.nn.utils.clip_grad_norm_(self.master_weights, 1.0)
        self.optimizer.step()
        torch._foreach_copy_(self.weights, self.master_weights)
        torch._foreach_zero_(gradients)


def run_baseline(
    job: str, workload: Workload, size: str, count_overrides: dict[str, int | None]
) -> dict[str, Any]:
    torch.set_flush_denormal(True)  # XLA also flushes denormals to zero
    has_gpu = torch.cuda.is_available()
    device, platform = torch.device("cuda" if has_gpu else "cpu"), "gpu" if has_gpu else "cpu"
    config = TimingConfig.from_platform(platform, size, **count_overrides)

    def measure_peak_tflops() -> float:
        return timing.measure_matmul_tflops(
            platform,
            lambda width: create_random_tensor(device, width, width, std=1),
            lambda x: x @ x.T,
            _wait_for_device,
        )

    peak_tflops = measure_peak_tflops()
    time_job = _time_steps if job == "step" else _time_training
    try:
        latencies_ms, stages = time_job(workload, device, config)
    except torch.OutOfMemoryError:
        raise RunError("the baseline is out of memory; try fewer --layers") from None
    peak_mib = torch.cuda.max_memory_allocated() // 2**20 if has_gpu else get_peak_mib()
    tflop = sum(count_tflop_by_part(job, workload).values())
    peak_tflops = max(peak_tflops, measure_peak_tflops())
    return timing.summarize_timings(latencies_ms, tflop, peak_tflops) | {
        "stages_ms": stages,
        "platform": platform,
        "device": torch.cuda.get_device_name() if has_gpu else "cpu",
        "threads": torch.get_num_threads(),
        "dtype": "bfloat16",
        "peak_mib": peak_mib,
        "kernels": _describe_kernels(workload, device),
        "versions": timing.get_package_versions("torch", "transformers"),
    }


def count_tflop_by_part(job: str, workload: Workload) -> dict[str, float]:
    """Counts the TFLOP of one step or training sample on the meta device."""
    flops = {"qwen": Qwen(workload, META).count_flops(training=job == "train")}
    if workload.vggt:
        with FlopCounterMode(display=False) as counter:
            if job == "step":
                StreamingGeometry(workload, META)()
            else:
                _enable_fusion_gradients(geometry := Geometry(workload, WINDOW_FRAME_COUNT, META))
                _run_geometry_microbatch(geometry)
        flops["vggt"] = counter.get_total_flops()
    return {part: count / 1e12 for part, count in flops.items()}


@torch.inference_mode()
def _time_steps(
    workload: Workload, device: torch.device, config: TimingConfig
) -> tuple[list[float], dict[str, float]]:
    """Times steps that preprocess only the new frame; the authors preprocess all nine."""
    qwen, geometry = Qwen(workload, device), workload.vggt and StreamingGeometry(workload, device)
    frames = timing.generate_random_frames(*workload.frame)
    initial_frames = (qwen.preprocess(next(frames)) for _ in range(WINDOW_FRAME_COUNT))
    window = collections.deque(initial_frames, WINDOW_FRAME_COUNT)

    def encode_geometry(rgb: np.ndarray) -> None:
        if geometry:
            resize_frame(rgb, workload.grid, geometry.config.patch_size, device)
            geometry()

    def generate_action(rgb: np.ndarray) -> None:
        window.append(qwen.preprocess(rgb))
        qwen.generate(window).tolist()

    def time_step(synchronize: Callable[[], None] = lambda: None) -> list[float]:
        rgb = next(frames)
        geometry_ms = measure_latency_ms(lambda: encode_geometry(rgb), synchronize)
        language_ms = measure_latency_ms(lambda: generate_action(rgb), _wait_for_device)
        log_timing("baseline step", geometry_ms + language_ms)
        return [geometry_ms, language_ms]

    for _ in range(config.warmup_count):
        time_step()
    timings = [time_step() for _ in range(config.baseline_steps)]
    has_gpu = device.type == "cuda"
    stages = time_step(_wait_for_device) if has_gpu else np.mean(timings, axis=0).tolist()
    return list(map(sum, timings)), dict(zip(("geometry", "language"), stages, strict=True))


def _time_training(
    workload: Workload, device: torch.device, config: TimingConfig
) -> tuple[list[float], dict[str, float]]:
    trainer = BaselineTrainer(workload, device)
    _wait_for_device()
    timings = []
    for _ in range(config.warmup_count + config.passes):
        gradient_ms = measure_latency_ms(trainer.accumulate_gradients, _wait_for_device)
        log_timing("baseline microbatch", gradient_ms)
        update_ms = measure_latency_ms(trainer.update_weights, _wait_for_device)
        timings.append((gradient_ms, log_timing("baseline update", update_ms)))
    sample_ms = np.array(timings[-config.passes :]) / [workload.micro_batch, workload.batch_size]
    stages = dict(zip(("passes", "update"), sample_ms.mean(axis=0).tolist(), strict=True))
    return sample_ms.sum(axis=1).tolist(), stages


def _enable_fusion_gradients(geometry: Geometry) -> list[torch.Tensor]:
    return [weight.requires_grad_() for branch in geometry.fusion for weight in branch]


def _run_geometry_microbatch(geometry: Geometry) -> None:
    with torch.no_grad():
        geometry.encode([torch_vggt.attend_to_earlier_frames] * geometry.config.aggregator.depth)
    for output in geometry.fuse():
        output.backward(output.detach())


def _describe_kernels(workload: Workload, device: torch.device) -> dict[str, str]:
    def get_attention_kernel(width: int, causal: bool = False) -> str:
        x = create_random_tensor(device, 1, 16, 1024, width)
        return SDPBackend(torch._fused_sdp_choice(x, x, x, is_causal=causal)).name.lower()

    def get_optional_kernel(module: str, name: str) -> str:
        """transformers imports `module` if it is installed, and uses it only on a GPU."""
        return name if device.type == "cuda" and module in sys.modules else "plain PyTorch"

    text, vision = workload.qwen["text_config"], workload.qwen["vision_config"]
    kernels = {
        "decoder attention": get_attention_kernel(text["head_dim"], causal=True),
        "vision attention": get_attention_kernel(vision["hidden_size"] // vision["num_heads"]),
        "delta rule": get_optional_kernel("fla.ops.gated_delta_rule", "flash-linear-attention"),
        "convolution": get_optional_kernel("causal_conv1d", "causal-conv1d"),
    }
    if size := workload.vggt and workload.vggt.sizes.aggregator:
        with torch_vggt.select_attention_backend(device):
            kernels["vggt attention"] = get_attention_kernel(size.head_width)
    return kernels


def _wait_for_device(*_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
