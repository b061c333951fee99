"""Two ways from the store to views on the device. Neither pays for sampling: the rows were drawn ahead."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from throughput.job import Job
from throughput.peers.views import BatchedViews, torchvision_views

Feed = Iterator[tuple[Tensor, dict[str, Tensor]]]
"""Views (2 × batch × 1 × height × width) and columns (2 × batch), without end."""

READERS = 4  # as many threads, and batches ahead, as octjax's loader has


class _Pairs(Dataset):
    """Example n is pair n of the drawn batches, which repeat."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._columns = {name: values.reshape(-1, 2) for name, values in np.load(job.batches_file).items()}
        self._view = torchvision_views(job.config["views"], job.images().shape[1:3])
        self._images: np.ndarray | None = None

    def __len__(self) -> int:
        return self._job.config["steps"] * self._job.config["batch_size"]

    def __getitem__(self, number: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        if self._images is None:  # in the worker: a memory map would be copied whole to one that is spawned
            self._images = self._job.images()
        columns = {name: values[number % len(values)] for name, values in self._columns.items()}
        scans = [Image.fromarray(self._images[row, :, :, 0]) for row in columns["scan"]]
        return torch.stack([self._view(scan) for scan in scans]), columns


def from_workers(job: Job, device: torch.device) -> Feed:
    # Each worker keeps two batches ready. The warm-up window must use them up, or it lends them to the next.
    workers = max(1, min(job.cores, job.window_steps // 2))
    loader = DataLoader(
        _Pairs(job), job.config["batch_size"], num_workers=workers, pin_memory=device.type == "cuda"
    )
    for views, columns in loader:
        yield (
            views.to(device, non_blocking=True).transpose(0, 1),
            {name: values.to(device, non_blocking=True).T for name, values in columns.items()},
        )


def on_device(job: Job, device: torch.device) -> Feed:
    views = BatchedViews(job.config["views"], job.images().shape[1:3]).to(device)
    make_views = torch.compile(views, dynamic=False, mode=job.compile_mode)
    for batch in _prefetched(job, device):
        scans = batch.pop("scans")
        yield make_views(scans.flatten(0, 1)).unflatten(0, (2, -1)), batch


def _prefetched(job: Job, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Threads gather uint8 scans into pinned memory, and copy them on a side stream while the step runs."""
    images = job.images()[..., 0]
    drawn = {
        name: np.ascontiguousarray(values.swapaxes(1, 2))
        for name, values in np.load(job.batches_file).items()
    }
    side = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read(number: int) -> tuple[dict[str, Tensor], torch.cuda.Event | None]:
        batch = {name: torch.from_numpy(values[number % len(values)]) for name, values in drawn.items()}
        rows = batch["scan"].numpy()
        scans = torch.empty((*rows.shape, *images.shape[1:]), dtype=torch.uint8, pin_memory=side is not None)
        np.take(images, rows, axis=0, out=scans.numpy(), mode="clip")  # the default mode copies twice
        batch["scans"] = scans
        if side is None:
            return batch, None
        # The pinned allocator reuses a block only once its copy is over; pinning `scans` again is free.
        with torch.cuda.stream(side):
            batch = {name: host.pin_memory().to(device, non_blocking=True) for name, host in batch.items()}
        return batch, side.record_event()

    with ThreadPoolExecutor(READERS) as readers:
        ahead = deque(readers.submit(read, number) for number in range(READERS))
        for number in itertools.count(READERS):
            batch, copied = ahead.popleft().result()
            ahead.append(readers.submit(read, number))
            if copied is not None:
                main = torch.cuda.current_stream(device)
                main.wait_event(copied)
                for tensor in batch.values():
                    tensor.record_stream(main)  # or the side stream could reuse it while the step reads it
            yield batch
