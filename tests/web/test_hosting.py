"""The web UI behind nginx and an API key, the OpenAPI viewer, and the embedded search box."""

import re
import sys
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support import sample_images
from tests.support.api_client import ApiClient, assert_ok
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import Process
from tests.support.programs import ROOT
from tests.support.proxies import PATH_PREFIX, run_proxy

OVERSIZED_JPEG = sample_images.make_jpeg("cat") + bytes(2_000_000)
"""Over the default `client_max_body_size` of nginx, 1 MiB."""
EMPTY_SITE_BLOCK = """location / { default_type text/html; return 200 '<link rel="icon" href="data:,">'; }"""


@pytest.fixture(scope="module")
def site_url():
    """The origin of an empty page."""
    with run_proxy("nginx", "", EMPTY_SITE_BLOCK) as url:
        yield url.removesuffix(PATH_PREFIX)


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, site_url):
    """A server behind an nginx that strips a path prefix, with keys to read `shop` and write `uploads`."""
    variables = {"SEGSEARCH_CORS_ORIGINS": site_url, "SEGSEARCH_MODEL": "dinov2-small"}
    with EmbeddedDeployment(tmp_path_factory.mktemp("proxy"), variables=variables) as server:
        with ApiClient(server.url, collection="shop") as api:
            for name in "shop", "uploads":
                assert_ok(api.post("/collections", json={"name": name}))
            assert_ok(api.add_image("a/b c?#%é.jpg", sample_images.make_jpeg("cat")))
        read_key, write_key = (
            server.run("keys", "create", "--scope", scope, "--collection", name).stdout.strip()
            for scope, name in (("read", "shop"), ("write", "uploads"))
        )
        with run_proxy("nginx", server.url) as url:
            yield SimpleNamespace(url=url, read_key=read_key, write_key=write_key)


def open_with_key(open_page, url, key):
    ui = open_page(url)
    ui.allow_request_error("401")
    ui.page.get_by_label("API key", exact=True).fill(key)
    ui.get_button("Use key").click()
    return ui


def assert_no_external_resources(ui, url):
    policy = ui.response.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|http|\*", policy)
    assert all(request_url.startswith((url, "blob:", "data:")) for request_url in ui.request_urls)


def test_page_prompts_for_api_key_and_omits_it_from_urls(open_page, proxy):
    url, key = f"{proxy.url}/", proxy.read_key
    ui = open_with_key(open_page, url, "seg_wrong")
    expect(ui.page.get_by_role("alert")).to_contain_text("unknown or revoked")
    ui.check_accessibility()
    ui.page.get_by_label("API key", exact=True).fill(key)
    ui.get_button("Use key").click()
    expect(ui.page.get_by_label("Collection")).to_have_value("shop")

    ui.page.reload()
    ui.choose_file(sample_images.make_jpeg("cat", 2))
    ui.assert_image_loaded(ui.page.locator(".results").get_by_alt_text("a/b c?#%é.jpg"))
    assert not any(key[-20:] in text for text in (*ui.request_urls, ui.page.content()))
    assert_no_external_resources(ui, url)


def test_page_displays_and_deletes_ids_that_proxy_would_rewrite(open_page, proxy):
    rewritten_ids = ["shop//a.jpg", "https://shop.example/a.jpg?size=2", "x/../shop/a.jpg", "ÿ>?~"]
    with ApiClient(proxy.url, proxy.write_key, "uploads") as api:
        for image_id in "shop/a.jpg", *rewritten_ids:
            assert_ok(api.add_image(image_id, sample_images.make_jpeg("cat")))
        ui = open_with_key(open_page, f"{proxy.url}/#/photos", proxy.write_key)
        for image_id in rewritten_ids:
            ui.get_button(image_id).click()
            ui.assert_image_loaded(ui.page.locator("dialog").get_by_alt_text(image_id))
            ui.get_button("Delete photo").click()
            expect(ui.get_card(image_id)).to_have_count(0)
        stored_ids = {image["image_id"] for image in assert_ok(api.get("/images"))["items"]}
    assert "shop/a.jpg" in stored_ids
    assert stored_ids.isdisjoint(rewritten_ids)


def test_upload_over_proxy_body_limit_fails_alone_with_cause(open_page, proxy, tmp_path):
    image_directory = sample_images.write_images(tmp_path / "batch", ["cat", "coffee", "rocket"])
    (image_directory / "big.jpg").write_bytes(OVERSIZED_JPEG)
    ui = open_with_key(open_page, f"{proxy.url}/#/photos", proxy.write_key)
    ui.allow_request_error("413")

    ui.page.locator("input[webkitdirectory]").set_input_files(image_directory)
    expect(ui.page.locator(".uploads")).to_contain_text("Done · 3 added, 1 failed")
    expect(ui.page.locator(".upload-messages")).to_contain_text(
        f"batch/big.jpg The upload of {len(OVERSIZED_JPEG):,} bytes exceeds the request body limit of a proxy"
    )


def test_cross_origin_search_box_reports_proxy_body_limit(open_page, proxy, site_url):
    ui = open_page(site_url)
    ui.page.set_content(
        f'<script type="module" src="{proxy.url}/web/segsearch-box.js"></script>'
        f'<segsearch-box key="{proxy.read_key}" collection="shop"></segsearch-box>'
    )
    expect(ui.get_button("Choose a photo")).to_be_visible()
    expect(ui.page.get_by_label("Search text")).to_be_hidden()
    ui.page.locator("segsearch-box").evaluate("box => box.toggleAttribute('text-search')")
    expect(ui.page.get_by_label("Search text")).to_be_visible()
    ui.allow_request_error("(413|ERR_FAILED)")
    ui.allow_console_error("Access to fetch .* blocked by CORS policy")  # The 413 has no CORS headers.

    ui.choose_file(OVERSIZED_JPEG)
    expect(ui.page.get_by_role("alert")).to_contain_text("exceeds the request body limit of a proxy")
    ui.choose_file(sample_images.make_jpeg("cat", 2), "New photo")
    ui.assert_image_loaded(ui.page.get_by_alt_text("a/b c?#%é.jpg"))


def test_openapi_viewer_runs_search_without_external_resources(open_page, proxy):
    url, key = f"{proxy.url}/", proxy.read_key
    ui = open_page(f"{url}docs#/search/search")
    page = ui.page

    page.locator(".auth-wrapper .authorize").click()
    page.locator(".modal-ux input").fill(key)
    page.locator(".modal-ux .authorize").click()
    page.locator(".modal-ux .btn-done").click()
    page.get_by_placeholder("collection").fill("shop")
    image_file = {"name": "cat.jpg", "mimeType": "image/jpeg", "buffer": sample_images.make_jpeg("cat")}
    page.locator("input[type=file]").set_input_files(image_file)
    ui.get_button("Execute").click()

    expect(page.locator(".live-responses-table")).to_contain_text("a/b c?#%é.jpg")
    assert_no_external_resources(ui, url)


def test_example_shop_embeds_search_box(open_page, tmp_path):
    image_directory = sample_images.write_images(tmp_path / "stock", ["cat", "cat-and-motorcycle", "coffee"])
    (metadata_file := tmp_path / "stock.csv").write_text(
        "file,name,url,price\ncat,Tabby,/tabby,5\ncat-and-motorcycle,<b>Both</b>,javascript:alert(1),90\n"
    )
    command = [
        sys.executable,
        ROOT / "examples" / "shop" / "run.py",
        image_directory,
        "--metadata",
        metadata_file,
    ]
    shop_process = Process(command, {}, tmp_path / "log").start()
    try:
        url = shop_process.wait_until(
            lambda: re.search(r"The shop is at (\S+)\. ", shop_process.log.read_text())
        )[1]
        ui = open_page(url)
        page = ui.page

        ui.choose_file(sample_images.make_jpeg("cat", 2))
        ui.assert_image_loaded(page.get_by_alt_text("Tabby"))
        ui.check_accessibility()

        ui.get_button("<b>Both</b>").click()
        expect(page.locator("#selection")).to_have_text("You chose stock/cat-and-motorcycle.jpg")
        expect(ui.heading).to_contain_text("motorcycle")

        page.locator("segsearch-box").evaluate("""box => box.setAttribute("filter", '{"price": 5}')""")
        expect(ui.image_names).to_have_text(["Tabby"])
        ui.get_button("Tabby").click()
        expect(page).to_have_url(f"{url}/tabby")
        page.close()
        assert shop_process.stop() == 0
    finally:
        shop_process.kill()
