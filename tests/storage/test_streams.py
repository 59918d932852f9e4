import gzip
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from averager import FormatError
from averager.storage.files import BytesFile, Region
from averager.storage.streams import RegionStream, StreamedFile
from tests.errors import raises

CHUNK_BYTES = 1 << 16
DATA = random.Random(0).randbytes(400 * CHUNK_BYTES)
COMPRESSED = Region.from_file(BytesFile(gzip.compress(DATA, 0), "packed"))


class CountingFactory:
    """Creates decoders, and counts them."""

    passes = 0

    def __call__(self, region):
        self.passes += 1
        return gzip.GzipFile(fileobj=RegionStream(region))


def assert_chunks_match(file, indices):
    for index in indices:
        assert file.read(index * CHUNK_BYTES, CHUNK_BYTES) == DATA[index * CHUNK_BYTES :][:CHUNK_BYTES]


def test_nearly_sequential_reads_take_one_pass():
    rng, file = random.Random(1), StreamedFile(CountingFactory(), COMPRESSED, len(DATA))
    assert_chunks_match(file, sorted(range(400), key=lambda index: index + rng.uniform(0, 20)))
    assert file.create_decoder.passes == 1


def test_random_reads_from_threads_take_few_passes():
    file = pickle.loads(pickle.dumps(StreamedFile(CountingFactory(), COMPRESSED, len(DATA))))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda seed: assert_chunks_match(file, random.Random(seed).sample(range(400), 50)), range(4)
            )
        )
    assert file.create_decoder.passes < 20


@pytest.mark.parametrize("difference", [-1, 1])
def test_wrong_declared_size_raises(difference):
    with raises(FormatError, "corrupt_file"):
        StreamedFile(CountingFactory(), COMPRESSED, len(DATA) + difference).read(0, len(DATA) + difference)
