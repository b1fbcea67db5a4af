"""Regenerate docs/screenshot.webp: python -m tests.web.screenshot

It shows crops of scikit-image's sample images, all CC0 or in the public domain: the coffee by Rachel
Michetti, the cat by Stéfan van der Walt, the cameraman by Lav Varshney, the astronaut by NASA and the
rocket by SpaceX.
"""

from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from tests.support import sample_images
from tests.support.api_client import ApiClient, assert_ok
from tests.support.browser import launch_chromium
from tests.support.embedded import EmbeddedDeployment
from tests.support.programs import ROOT
from tests.web.page_object import PageObject, expect

CROP_BOXES = {
    "cameraman": [(0, 30, 512, 400), (20, 40, 380, 460), (60, 40, 460, 330)],
    "astronaut": [(0, 0, 512, 400), (60, 0, 400, 440)],
    "rocket": [(0, 0, 640, 427), (150, 60, 500, 427)],
    "coffee": [(0, 0, 600, 400)],
    "cat": [(0, 0, 451, 300)],
}


def make_cropped_jpeg(name, box):
    sample_images.load_image(name).crop(box).save(file := BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def main():
    with (
        TemporaryDirectory() as data_directory,
        EmbeddedDeployment(Path(data_directory)) as server,
        ApiClient(server.url) as api,
        launch_chromium() as browser,
    ):
        for name, boxes in CROP_BOXES.items():
            for index, box in enumerate(boxes, 1):
                assert_ok(api.add_image(f"{name}-{index}.jpg", make_cropped_jpeg(name, box)))
        ui = PageObject(browser.new_page(viewport={"width": 1280, "height": 678}, device_scale_factor=1.5))
        ui.page.goto(server.url)
        ui.choose_file(make_cropped_jpeg("cameraman", (0, 45, 500, 400)))
        expect(ui.image_names.first).to_be_visible()
        ui.get_button("sky").click()
        expect(ui.heading).to_contain_text("sky")
        ui.page.locator(".results .card").first.hover()
        ui.page.wait_for_load_state("networkidle")
        screenshot = ui.page.screenshot(animations="disabled")
    Image.open(BytesIO(screenshot)).save(ROOT / "docs" / "screenshot.webp", quality=88)


if __name__ == "__main__":
    main()
