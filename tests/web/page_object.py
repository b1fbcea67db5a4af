"""Page object for the web UI: locators, user actions and assertions."""

import json
import re
from base64 import b64encode

from playwright.sync_api import expect

from tests.support.programs import find_program

expect.set_options(timeout=60_000)

DISPATCH_FILE_EVENT_SCRIPT = """(element, [type, bytes]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], "image.jpg"));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  element.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


class PageObject:
    def __init__(self, page):
        self.page = page
        self.errors, self.request_urls = [], []
        self._allowed_error_patterns = []
        page.set_default_timeout(60_000)
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("request", lambda request: self.request_urls.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        self.heading = page.locator(".results h2")
        self.image_names = page.locator(":is(.results, .view) .grid:not([aria-busy]) .name")

    def allow_console_error(self, pattern):
        self._allowed_error_patterns.append(pattern)

    def allow_request_error(self, pattern):
        """Allow the console error that Chromium logs for each failed request that matches `pattern`."""
        self.allow_console_error(f"Failed to load resource: .*{pattern}")

    @property
    def unexpected_errors(self):
        return [
            error
            for error in self.errors
            if not any(re.match(pattern, error) for pattern in self._allowed_error_patterns)
        ]

    def get_button(self, name, parent=None):
        return (parent or self.page).get_by_role("button", name=name, exact=True)

    def get_card(self, name):
        return self.page.locator(".card:visible").filter(has=self.page.get_by_alt_text(name, exact=True))

    def choose_file(self, data, button_name="Choose a photo", filename="image.jpg", mime_type="image/jpeg"):
        with self.page.expect_file_chooser() as chooser:
            self.get_button(button_name).click()
        chooser.value.set_files({"name": filename, "mimeType": mime_type, "buffer": data})

    def dispatch_file_event(self, event_type, data, selector=".panel"):
        """Dispatch a "paste" or "drop" event on `selector`, with `data` as its file."""
        self.page.locator(selector).evaluate(
            DISPATCH_FILE_EVENT_SCRIPT, [event_type, b64encode(data).decode()]
        )

    def get_page_coordinates(self, x, y):
        """Convert `x` and `y`, fractions of the displayed image's width and height, to page coordinates."""
        frame = self.page.locator(".frame:visible").last.bounding_box()
        return frame["x"] + x * frame["width"], frame["y"] + y * frame["height"]

    def drag_box(self, x0, y0, x1, y1):
        self.page.mouse.move(*self.get_page_coordinates(x0, y0))
        self.page.mouse.down()
        self.page.mouse.move(*self.get_page_coordinates(x1, y1))
        self.page.mouse.up()

    def assert_image_loaded(self, image):
        expect(image).to_be_visible()
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0

    def check_accessibility(self):
        expect(self.page.locator("[aria-busy]")).to_have_count(0)
        if not self.page.evaluate("'axe' in window"):
            node_modules = next(
                p for p in find_program("openapi-ts").resolve().parents if p.name == "node_modules"
            )
            self.page.evaluate(f"() => {{{(node_modules / 'axe-core' / 'axe.min.js').read_text()}}}")
        # Preloading would fetch the style sheets again, which the Content-Security-Policy may block.
        violations = self.page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")[
            "violations"
        ]
        serious_violations = {
            v["id"]: v["nodes"][0] for v in violations if v["impact"] in ("serious", "critical")
        }
        assert not serious_violations, json.dumps(serious_violations, indent=1)
