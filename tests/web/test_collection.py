import re

from playwright.sync_api import expect

from segsearch.ingest.file_discovery import find_image_files
from tests.support import sample_images
from tests.support.api_client import assert_ok

MARKUP = "<img src=x onerror=alert(1)>"


def test_page_uploads_directories_with_progress_and_deletes_images(open_page, api, tmp_path):
    pets_directory = sample_images.write_images(tmp_path / "pets", ["cat", "coffee"])
    sample_images.write_images(pets_directory / "été", ["rocket"])
    (pets_directory / "half.jpg").write_bytes(sample_images.make_jpeg("cat")[:5000])
    (pets_directory / ".DS_Store").write_bytes(b"x")
    for excluded_name in "$RECYCLE.BIN/S-1", "#recycle", "@eaDir/cat.jpg", "Catalog Previews.lrdata/0":
        sample_images.write_images(pets_directory / excluded_name, ["cat"])
    ui = open_page(api.page_url)
    page, uploads = ui.page, ui.page.locator(".uploads")
    ui.allow_request_error("(409|422)")

    expect(page.get_by_text("This collection is empty")).to_be_visible()
    page.get_by_role("link", name="Add photos").click()
    page.locator("input[webkitdirectory]").set_input_files(pets_directory)
    expect(uploads).to_contain_text("Done · 3 added, 5 skipped, 1 failed")
    expect(uploads).to_contain_text("pets/half.jpg")
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 1)
    expect(ui.image_names).to_have_text(["pets/cat.jpg", "pets/coffee.jpg", "pets/été/rocket.jpg"])
    cli_ids = [file.image_id for file in find_image_files([pets_directory]).files]
    assert sorted([*ui.image_names.all_text_contents(), "pets/half.jpg"]) == cli_ids
    ui.check_accessibility()

    for expected_count, name in (4, "astronaut"), (5, "cameraman"):
        ui.dispatch_file_event("drop", sample_images.make_jpeg(name), ".view")
        expect(ui.image_names).to_have_count(expected_count)
    expect(uploads).to_contain_text("Another image has this id")

    ui.get_button("pets/été/rocket.jpg").click()
    ui.get_button("Delete photo").click()
    expect(ui.image_names).to_have_count(4)
    assert assert_ok(api.get("/images"))["total"] == 4

    page.get_by_label("Collection").select_option("default")
    expect(ui.image_names).to_have_count(len(sample_images.NAMES))


def test_scrolling_loads_next_page_of_images_and_results(open_page, api):
    for trim in range(33):
        assert_ok(api.add_image(f"{trim:02}", sample_images.make_jpeg("cat", trim)))
    ui = open_page(f"{api.page_url}#/photos", viewport={"width": 800, "height": 500})

    def assert_count_after_scroll(expected_count):
        expect(ui.image_names).to_have_count(30)
        ui.image_names.last.scroll_into_view_if_needed()
        expect(ui.image_names).to_have_count(expected_count)
        assert len(set(ui.image_names.all_text_contents())) == expected_count

    assert_count_after_scroll(33)
    ui.get_button("Search by this photo", ui.get_card("32")).click()
    assert_count_after_scroll(32)


def test_tree_and_concept_views_link_to_images(open_page, server):
    ui = open_page(f"{server.url}/#/concepts")
    page = ui.page
    page.get_by_role("link", name="cat 3 photos").click()
    expect(ui.image_names).to_have_count(3)
    page.goto(f"{server.url}/#/photos?with=motorcycle&with=motorcycle")
    expect(page.get_by_role("heading", level=1)).to_have_text("Photos with motorcycle")
    expect(ui.get_card("motorcycle")).to_be_visible()

    page.get_by_role("link", name="Tree", exact=True).click()
    ui.get_button("Rebuild").click()
    expect(page.get_by_role("heading", name="Set 1")).to_be_visible()
    page.locator(".expander:enabled").first.click()
    ui.check_accessibility()
    page.get_by_role("link", name=re.compile(r"^\+ ")).first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(re.compile("Photos with .* and "))
    expect(ui.image_names.first).to_be_visible()


def test_concept_editor_teaches_concept_and_markup_is_escaped(open_page, api):
    assert_ok(api.add_image(MARKUP, sample_images.make_jpeg("coffee"), {MARKUP: MARKUP, "list": [MARKUP]}))
    assert_ok(api.add_image("again", sample_images.make_jpeg("coffee", 20)))
    assert_ok(api.add_image("rocket"))
    ui = open_page(f"{api.page_url}#/concepts")
    page = ui.page

    def assert_markup_is_escaped(selector, expected_count=1):
        expect(page.locator(selector).get_by_text(MARKUP)).to_have_count(expected_count)
        expect(page.locator("img[src=x]")).to_have_count(0)

    ui.get_button("Teach a concept").click()
    page.get_by_label("Name of the concept").fill(MARKUP)
    ui.get_button(MARKUP).click()
    assert_markup_is_escaped("dialog", 4)
    ui.drag_box(0.25, 0.03, 0.72, 0.8)
    ui.check_accessibility()
    ui.get_button("Example").click()
    ui.get_button("rocket").click()
    ui.get_button("Counter-example").click()
    ui.get_button("Teach").click()
    assert_markup_is_escaped("h1")
    expect(ui.get_card("again")).to_be_visible()
    expect(ui.get_card("rocket")).to_have_count(0)

    ui.get_button("Search by this photo", ui.get_card(MARKUP)).click()
    assert_markup_is_escaped(".chips")
    assert_markup_is_escaped(".overlays", page.locator(".region-label").filter(has_text=MARKUP).count())
    page.get_by_role("link", name="Concepts").click()
    assert_markup_is_escaped(".tiles")
    ui.check_accessibility()
    ui.get_button(f"Delete {MARKUP}").click()
    expect(page.get_by_role("heading", name="In this collection")).to_be_visible()
    assert not any(item["taught"] for item in assert_ok(api.get("/concepts"))["items"])
