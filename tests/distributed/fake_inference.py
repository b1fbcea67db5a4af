"""`LocalInference` with a fake model that blocks, raises or kills its process, depending on its input.

Run as a module, it starts a worker on the Redis URL in its first argument.
"""

import os
import signal
import sys
import threading

import numpy as np

from segsearch.core.types import Analysis, ModelInfo, WorkingCopy
from segsearch.errors import InvalidRequest, ModelUnavailable
from segsearch.inference.job_queue import JobQueue
from segsearch.inference.local import LocalInference
from segsearch.redis_client import connect_redis
from segsearch_workers.worker import Worker

MODEL = ModelInfo("fake", "fake-1", ("cat",), (), 2)


def make_working_copies(*contents):
    """Return a working copy for each of `contents`. Its width is its index, which its analysis repeats."""
    return [WorkingCopy(content, width, 1) for width, content in enumerate(contents)]


class FakeModel:
    info = MODEL

    def __init__(self):
        self.batches = []
        self.completed_images = []
        self.resume_event = threading.Event()
        self.is_broken = False

    def analyse_images(self, working_copies):
        self.batches.append(contents := [working_copy.jpeg for working_copy in working_copies])
        if b"wait" in contents:
            self.resume_event.wait(120)
        if b"kill" in contents:
            os.kill(os.getpid(), signal.SIGKILL)
        if b"unavailable" in contents:
            raise ModelUnavailable("The model file is missing.")
        if b"out of memory" in contents:
            raise MemoryError
        if self.is_broken or b"raise" in contents or (b"raise once" in contents and len(self.batches) == 1):
            raise RuntimeError
        self.completed_images += contents
        labels, vector = np.zeros((1, 1), np.uint8), np.ones(2, np.float32)
        return [Analysis(MODEL.id, image.width, 1, (), labels, vector) for image in working_copies]

    def encode_texts(self, texts):
        """Return the vector (length, 1) for each text."""
        self.batches.append(list(texts))
        if "too long" in texts:
            raise InvalidRequest("text exceeds 64 tokens.")
        if "raise" in texts:
            raise RuntimeError
        return [np.array([len(text), 1], np.float32) for text in texts]


def create_inference(model, cores=2):
    inference = LocalInference("cpu", cores, None)
    inference.get_model = lambda *_, **__: model
    return inference


if __name__ == "__main__":
    queue = JobQueue(connect_redis(sys.argv[1]))
    with Worker(queue, create_inference(FakeModel()), thread_count=2, batch_size=8).run_in_background():
        threading.Event().wait()
