"""The whole update as one CUDA graph, used only after it has agreed with the eager update."""

from collections.abc import Callable

import torch

# Trains on the batch at a fixed address, and returns its figures.
Step = Callable[[], torch.Tensor]

_WARM_UP_STEPS = 3
_CHECK_STEPS = 2  # the second shows whether the optimiser's state moves on
_TOLERANCE = 0.05  # of the size of the change: bf16 kernels need not add in the same order twice


def capture(step: Step) -> Step:
    """Record `step` as a CUDA graph. Warming up trains, so the caller puts the state back."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    recording = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
    try:
        # The outer context puts the stream back, which a failed capture does not.
        with torch.cuda.stream(torch.cuda.current_stream()), recording:
            figures = step()
    except RuntimeError:
        # A failed capture also leaves the generator marked as capturing, so it refuses to draw. A copy is not marked.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator.graphsafe_set_state(generator.clone_state())
        raise

    def replay() -> torch.Tensor:
        graph.replay()
        return figures

    return replay


def checked(
    step: Step, state: list[torch.Tensor], warn: Callable[[str], None], capture: Callable[[Step], Step] = capture
) -> Step:
    """The captured `step` if it gives the same figures and changes `state` alike; else, with a warning, `step`.

    `state` is every tensor that a step changes. It is left as it was.
    """
    start = [tensor.detach().clone() for tensor in state]
    random = torch.cuda if state[0].is_cuda else torch.random  # for dropout and noisy layers
    random_start = random.get_rng_state()

    @torch.no_grad()
    def restore() -> None:
        random.set_rng_state(random_start)
        for tensor, saved in zip(state, start, strict=True):
            tensor.copy_(saved)
            tensor.grad = None

    def effects(candidate: Step) -> list[torch.Tensor]:
        restore()
        figures = [candidate().clone() for _ in range(_CHECK_STEPS)]
        return figures + [now.detach().float() - before.float() for now, before in zip(state, start, strict=True)]

    try:
        expected = effects(step)
        try:
            graph = capture(step)
            found = effects(graph)
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            warn(f"The update could not be captured as a CUDA graph, so it runs eagerly: {cause}")
            return step
        if all((got - due).norm() <= _TOLERANCE * due.norm() + 1e-12 for got, due in zip(found, expected, strict=True)):
            return graph
        warn("The CUDA graph and the eager update gave different results, so the update runs eagerly.")
        return step
    finally:
        restore()
