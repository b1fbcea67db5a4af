"""Serve an example shop with the search box, and a segsearch server with API keys on another port.

    python examples/shop/run.py DIRECTORY [--metadata products.csv]

Use the Python that has segsearch installed. Arguments go to `segsearch add`. Data is deleted on exit.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory
from threading import Thread

SEGSEARCH = Path(sys.executable).with_name("segsearch")
PAGE_TEMPLATE = Template(Path(__file__).with_name("index.html").read_text())


class ShopHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(self.server.page.encode())


def run_shop(data_directory, site):
    origin = f"http://127.0.0.1:{site.server_port}"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SEGSEARCH_")}
    # CORS allows browser requests from this origin only.
    variables |= {"SEGSEARCH_DATA": data_directory, "SEGSEARCH_CORS_ORIGINS": origin}

    def run_segsearch(*arguments):
        return subprocess.run(
            [SEGSEARCH, *arguments], env=variables, stdout=subprocess.PIPE, text=True
        ).stdout

    run_segsearch("collections", "create", "shop")
    if not run_segsearch("add", "--collection", "shop", *sys.argv[1:]):
        sys.exit(1)
    # The key is visible to every visitor, so it is read-only, rate-limited and restricted to one collection.
    api_key = run_segsearch(
        "keys", "create", "--scope", "read", "--collection", "shop", "--rate-limit", "600"
    ).strip()

    command = [SEGSEARCH, "serve", "--port", "0"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as service:
        try:
            for line in service.stderr:
                sys.stderr.write(line)
                if match := re.search(r"segsearch is at (\S+)", line):
                    site.page = PAGE_TEMPLATE.substitute(service=match[1], key=api_key)
                    Thread(target=site.serve_forever, daemon=True).start()
                    print(f"The shop is at {origin}. Ctrl+C stops it.", flush=True)
        finally:
            service.terminate()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        TemporaryDirectory() as data_directory,
        ThreadingHTTPServer(("127.0.0.1", 0), ShopHandler) as site,
        suppress(KeyboardInterrupt),
    ):
        run_shop(data_directory, site)
