import re
from io import BytesIO
from pathlib import Path

from playwright.sync_api import expect

from tests.support.api_client import ApiClient, assert_ok
from tests.support.embedded import EmbeddedDeployment
from tests.support.sample_images import load_image, make_jpeg

PERSON_AND_CAT_JPEG = make_jpeg("astronaut-and-cat", 3)


def test_regions_and_chips_select_exclude_and_add_concepts(open_page, server):
    ui = open_page(server.url)
    page = ui.page
    ui.assert_image_loaded(ui.get_card("cat").locator("img"))
    expect(page.get_by_label("Search text")).to_be_hidden()  # The model has no text encoder.
    ui.check_accessibility()

    ui.choose_file(PERSON_AND_CAT_JPEG)
    expect(ui.heading).to_have_text(re.compile("^Photos with (cat and person|person and cat)$"))
    expect(ui.image_names.first).to_have_text("astronaut-and-cat")
    expect(ui.get_card("astronaut-and-cat").locator("rect")).to_have_count(2)
    expect(ui.get_card("cat")).to_contain_text("no person")
    expect(page.locator(".region.selected")).to_have_count(2)
    expect(page.locator(".divider")).to_have_count(0)  # Automatic concepts do not group the results.
    ui.check_accessibility()

    page.mouse.click(*ui.get_page_coordinates(0.22, 0.55))
    expect(ui.heading).to_have_text("Photos with cat")
    expect(ui.get_button("person")).to_have_attribute("aria-pressed", "false")
    ui.get_button("Exclude person").click()
    expect(ui.heading).to_have_text("Photos with cat, without person")
    expect(ui.get_card("astronaut-and-cat")).to_have_count(0)

    ui.get_button("Add motorcycle").click()
    with page.expect_response(re.compile("/confirm")):
        page.get_by_label("Add a concept").fill("Motorbike")  # An alias, which must not repeat the concept.
        page.keyboard.press("Enter")
    expect(ui.get_button("motorbike")).to_have_count(0)
    expect(ui.image_names.first).to_have_text("cat-and-motorcycle")
    expect(page.locator(".divider")).to_have_text("With 1 of the 2 concepts")
    page.get_by_label("Only photos with every concept").check()
    expect(ui.image_names).to_have_text(["cat-and-motorcycle"])
    expect(page.get_by_label("API calls")).to_contain_text('"concepts":["cat","motorcycle"]')
    page.get_by_label("Metadata").fill('{"price": {"gt": 100}}')
    page.keyboard.press("Enter")
    expect(page.get_by_text("No photo matches")).to_be_visible()


def test_user_can_select_either_of_two_person_regions(open_page, server):
    ui = open_page(server.url)
    ui.choose_file(make_jpeg("astronaut-and-cameraman"))
    expect(ui.get_button("person 1")).to_have_attribute("aria-pressed", "true")

    ui.get_button("person 2").click()
    expect(ui.get_button("person 1")).to_have_attribute("aria-pressed", "false")
    first_name = ui.image_names.first.text_content()
    ui.get_button("person 1").click()
    expect(ui.image_names.first).to_contain_text("astronaut" if first_name == "cameraman" else "cameraman")


def test_box_feedback_and_result_image_each_update_search(open_page, server):
    ui = open_page(server.url)
    ui.dispatch_file_event("paste", PERSON_AND_CAT_JPEG)
    expect(ui.image_names.first).to_be_visible()

    ui.drag_box(0.55, 0.05, 0.98, 0.95)
    expect(ui.heading).to_have_text("Photos with this object")
    expect(ui.image_names.first).to_contain_text("cat")

    ui.get_button("Bad match", ui.get_card("cat")).click()
    expect(ui.get_card("cat")).to_have_count(0)
    (good_match_button := ui.get_button("Good match", ui.get_card("cat-and-motorcycle"))).click()
    expect(good_match_button).to_have_attribute("aria-pressed", "true")
    expect(ui.get_card("cat")).to_have_count(0)

    ui.get_button("Search by this photo", ui.get_card("motorcycle")).click()
    expect(ui.image_names.first).to_have_text("motorcycle-again")


def test_text_field_searches_by_description_and_phrases(open_page, tmp_path):
    variables = {"SEGSEARCH_MODEL": "siglip2-base"}
    with EmbeddedDeployment(tmp_path, variables=variables) as server, ApiClient(server.url) as api:
        for name in "cat", "coffee", "motorcycle", "cat-and-motorcycle":
            assert_ok(api.add_image(name))
        ui = open_page(server.url)
        text_input = ui.page.get_by_label("Search text")

        def submit_text(text):
            text_input.fill(text)
            text_input.press("Enter")

        submit_text("a cup of espresso")
        expect(ui.heading).to_have_text("Photos matching “a cup of espresso”")
        expect(ui.image_names.first).to_have_text("coffee")
        ui.check_accessibility()
        ui.get_button("Bad match", ui.get_card("coffee")).click()
        expect(ui.image_names).to_have_count(3)

        submit_text('"Katze", "red motorbike" "katze"')
        expect(ui.image_names.first).to_have_text("cat-and-motorcycle")
        expect(ui.get_card("cat-and-motorcycle").locator("rect")).to_have_count(2)
        expect(ui.page.get_by_label("API calls")).to_contain_text("phrases=red motorbike")

        ui.get_button("Search by this photo", ui.get_card("cat-and-motorcycle")).click()
        expect(text_input).to_be_empty()
        expect(ui.image_names).to_have_count(3)
        for text, expected_name in ("a tabby cat", "cat"), ("a motorcycle in a garage", "motorcycle"):
            submit_text(text)
            expect(ui.heading).to_contain_text(f"matching “{text}”")
            expect(ui.image_names.first).to_have_text(expected_name)
        ui.page.close()


def test_every_search_method_is_selectable(open_page, server, api):
    methods = api.get("/openapi.json").json()["components"]["schemas"]["Search"]["properties"]["method"][
        "enum"
    ]
    ui = open_page(server.url)
    ui.dispatch_file_event("drop", make_jpeg("coffee", 3))
    for method in reversed(methods):
        with ui.page.expect_response(re.compile("/confirm" if method == "regions" else "/search")):
            ui.page.get_by_label("Compare").select_option(method)
        expect(ui.image_names.first).to_have_text("coffee")


def test_search_and_box_drawing_work_with_keyboard_only(open_page, server):
    ui = open_page(server.url)
    keyboard = ui.page.keyboard

    def focus_with_tab(control):
        expect(control).to_be_visible()
        for _ in range(60):
            if control.evaluate("control => control === document.activeElement"):
                return
            keyboard.press("Tab")
        raise AssertionError(f"Tab does not reach {control}")

    focus_with_tab(ui.get_button("astronaut-and-cat"))
    keyboard.press("Enter")
    expect(ui.image_names.first).to_be_visible()
    focus_with_tab(ui.get_button("person"))
    keyboard.press("Space")
    expect(ui.heading).to_have_text("Photos with cat")
    expect(ui.get_button("person")).to_be_focused()

    focus_with_tab(ui.get_button("Draw a box"))
    for key in "Enter", *["ArrowRight"] * 12, "Shift+ArrowDown", "Enter":
        keyboard.press(key)
    expect(ui.heading).to_have_text("Photos with this object")
    expect(ui.page.get_by_label("API calls")).to_contain_text(re.compile("box=(399|400),100,800,31[01]"))


def test_mobile_page_previews_formats_unsupported_by_browser(open_page, server):
    mobile_options = {"viewport": {"width": 360, "height": 760}, "is_mobile": True, "has_touch": True}
    ui = open_page(server.url, color_scheme="dark", **mobile_options)
    load_image("coffee").save(tiff := BytesIO(), "TIFF")
    heic_path = Path(__file__).parents[1] / "imaging" / "heic" / "cat-6.heic"

    for button_name, data, expected_name in (
        ("Choose a photo", tiff.getvalue(), "coffee"),
        ("New photo", heic_path.read_bytes(), "cat"),
    ):
        ui.choose_file(data, button_name)
        expect(ui.image_names.first).to_contain_text(expected_name)
        ui.assert_image_loaded(ui.page.get_by_alt_text("The photo to search by"))

    expect(ui.heading).to_be_in_viewport()
    ui.page.touchscreen.tap(*ui.get_page_coordinates(0.5, 0.5))
    expect(ui.heading).to_have_text("Photos like this one")
    assert ui.page.evaluate("document.documentElement.scrollWidth") == 360
    ui.check_accessibility()


def test_errors_are_displayed_and_expired_session_is_renewed(open_page, server, api):
    ui = open_page(server.url)
    page, alert = ui.page, ui.page.get_by_role("alert")
    ui.allow_request_error("(422|404|ERR_INTERNET_DISCONNECTED)")

    ui.choose_file(b"plain text")
    expected_detail = api.search(b"plain text").json()["detail"]
    expect(alert).to_have_text(expected_detail)

    page.context.set_offline(True)
    ui.choose_file(make_jpeg("cat"), "New photo")
    expect(alert).to_contain_text(f"Connection to {server.url} failed")
    page.context.set_offline(False)
    expired_session_url = f"{server.url}/query/expired/confirm"
    page.route("**/confirm?*", lambda route: route.continue_(url=expired_session_url), times=1)
    ui.get_button("Try again").click()
    expect(ui.image_names.first).to_have_text("cat")

    page.get_by_label("Add a concept").fill("hors")
    page.keyboard.press("Enter")
    expect(alert).to_contain_text("horse")
    ui.get_button("hors").click()
    expect(ui.image_names.first).to_have_text("cat")
