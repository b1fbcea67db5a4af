"""Memory bounds of decoding. Each test runs in a subprocess, because peak RSS never decreases."""

import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.imaging.variants import encode_image, encode_with_orientation

SCRIPT_PRELUDE = """
import io, pathlib, resource, sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from segsearch.imaging.working_copy import create_working_copy

def get_peak_mb():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, getrusage starts from the parent's peak.
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
"""
READ_DIRECTORY_SCRIPT = """
files = [path.read_bytes() for path in sorted(pathlib.Path().iterdir())] * 2
before = get_peak_mb()
copies = list(ThreadPoolExecutor(40).map(create_working_copy, files))
assert all(copy.width * copy.height == 48_000_000 for copy in copies)
print(get_peak_mb() - before)
"""


def measure_peak_growth_mb(script, directory):
    return float(subprocess.check_output([sys.executable, "-c", SCRIPT_PRELUDE + script], cwd=directory))


def test_concurrent_48_megapixel_decodes_use_memory_of_one(tmp_path):
    image = Image.new("RGB", (8000, 6000), "teal")
    (tmp_path / "a.jpg").write_bytes(encode_image(image, "JPEG", progressive=True, subsampling=0))
    (tmp_path / "b.tif").write_bytes(encode_with_orientation(image, "TIFF", 3, compression="packbits"))
    image.putalpha(128)
    (tmp_path / "c.png").write_bytes(encode_image(image, "PNG"))
    shutil.copy(Path(__file__).parent / "heic/48-megapixels.heic", tmp_path)
    assert measure_peak_growth_mb(READ_DIRECTORY_SCRIPT, tmp_path) < 400


def test_48_megapixel_jpeg_is_not_decoded_at_full_size(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_image(Image.new("RGB", (8000, 6000), "teal"), "JPEG"))
    assert measure_peak_growth_mb(READ_DIRECTORY_SCRIPT, tmp_path) < 40


def test_tiled_heic_is_not_held_at_full_size(tmp_path):
    shutil.copy(Path(__file__).parent / "heic/48-megapixels.heic", tmp_path)
    script = "from segsearch.imaging import decoders; decoders._MAX_WHOLE_GRID_PIXELS = 10**7"
    assert measure_peak_growth_mb(script + READ_DIRECTORY_SCRIPT, tmp_path) < 60


def test_gif_with_oversized_canvas_is_rejected_without_allocation(tmp_path):
    data = encode_image(Image.new("P", (7, 7)), "GIF", disposal=2)
    (tmp_path / "a.gif").write_bytes(data.replace(b"\7\0\7\0", (20_000).to_bytes(2, "little") * 2))
    script = """
before = get_peak_mb()
error = ThreadPoolExecutor().submit(create_working_copy, pathlib.Path("a.gif").read_bytes()).exception()
assert "20,000 x 20,000" in str(error)
print(get_peak_mb() - before)
"""
    assert measure_peak_growth_mb(script, tmp_path) < 20


def test_memory_does_not_grow_over_many_image_sizes(tmp_path):
    script = """
def read(number):
    file = io.BytesIO()
    size = 480 + number % 97, 20 + number % 101
    Image.new("RGB", size, "teal").save(file, ["JPEG", "BMP"][number % 2], icc_profile=b"%9999d" % number)
    create_working_copy(file.getvalue())

for number in range(2200):
    read(number)
    if number == 200:
        before = get_peak_mb()
print(get_peak_mb() - before)
"""
    assert measure_peak_growth_mb(script, tmp_path) < 8
