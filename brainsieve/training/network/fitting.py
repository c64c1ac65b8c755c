"""The optimiser with its schedule, and a training loop that resumes from a checkpoint."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_SECONDS = 60
_WARMUP_SHARE = 0.04


class Learner:
    """A network in training mode on the best device, with AdamW, linear warm-up and cosine decay.

    `get_peak_rate` maps a parameter's name to its highest learning rate.
    """

    def __init__(self, network: nn.Module, get_peak_rate: Callable[[str], float]) -> None:
        self.network = network.to(get_device(), memory_format=torch.channels_last).train()
        groups = defaultdict(list)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                groups[get_peak_rate(name), 0.05 * (parameter.ndim > 1)].append(parameter)
        self.optimiser = torch.optim.AdamW(
            [
                {"params": parameters, "peak_rate": rate, "weight_decay": decay}
                for (rate, decay), parameters in groups.items()
            ],
            betas=(0.9, 0.99),
            fused=True,
        )

    def update(self, loss: Tensor, progress: float) -> None:
        """One optimiser step. `progress` runs from 0 to 1 over the whole schedule, exclusive."""
        factor = min(1, progress / _WARMUP_SHARE) * (1 + math.cos(math.pi * progress)) / 2
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak_rate"] * factor
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 3)
        self.optimiser.step()


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def enable_mixed_precision() -> torch.autocast:
    """bfloat16 on a GPU; no effect on a CPU."""
    return torch.autocast(get_device().type, torch.bfloat16, enabled=torch.cuda.is_available())


@contextmanager
def start_second_thread() -> Iterator[Executor]:
    """An executor of one thread, which shares PyTorch's cores with the caller."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(1, thread_count // 2))
    try:
        with ThreadPoolExecutor(1) as executor:
            yield executor
    finally:
        torch.set_num_threads(thread_count)


def run_steps(
    learners: Sequence[Learner],
    run_step: Callable[[int], Tensor],
    step_count: int,
    checkpoint: Path | None,
) -> None:
    """Call `run_step`, which returns a loss to log, for each step that `checkpoint` has not recorded.

    The networks end on the CPU, in evaluation mode.
    """
    first_step = 0
    if checkpoint is not None and checkpoint.exists():
        state = torch.load(checkpoint, map_location=get_device(), weights_only=True)
        first_step = state["step"]
        for index, learner in enumerate(learners):
            learner.network.load_state_dict(state["networks"][index])
            if first_step < step_count:
                learner.optimiser.load_state_dict(state["optimisers"][index])
        torch.manual_seed(torch.initial_seed() + first_step)  # otherwise the first batches would repeat
        log.info("resuming at step %d of %d", first_step, step_count)
    saved_at = time.monotonic()
    for step in range(first_step, step_count):
        loss = run_step(step)
        if time.monotonic() - saved_at > _CHECKPOINT_INTERVAL_SECONDS or step + 1 == step_count:
            saved_at = time.monotonic()
            log.info("step %d of %d, loss %.3f", step + 1, step_count, loss.item())
            if checkpoint is not None:
                _save_checkpoint(checkpoint, learners, step + 1)
    for learner in learners:
        learner.network.to("cpu", memory_format=torch.contiguous_format).eval()


def fit_network(
    network: nn.Module,
    compute_loss: Callable[[int], Tensor],
    step_count: int,
    peak_rate: float,
    checkpoint: Path | None = None,
) -> None:
    """`run_steps` for one network with one learning rate. `compute_loss` takes the step's index."""
    learner = Learner(network, lambda _: peak_rate)

    def run_step(step: int) -> Tensor:
        learner.update(loss := compute_loss(step), (step + 0.5) / step_count)
        return loss

    run_steps([learner], run_step, step_count, checkpoint)


def _save_checkpoint(path: Path, learners: Sequence[Learner], step: int) -> None:
    state = {
        "step": step,
        "networks": [learner.network.state_dict() for learner in learners],
        "optimisers": [learner.optimiser.state_dict() for learner in learners],
    }
    torch.save(state, partial := path.with_suffix(".partial"))
    partial.replace(path)
