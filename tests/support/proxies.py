"""Real nginx and Apache on loopback, which serve an upstream URL under `PATH_PREFIX`."""

import re
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Process, find_free_port
from tests.support.programs import ROOT, find_program

PATH_PREFIX = "/segsearch"
EXAMPLE_UPSTREAM_URL = "http://127.0.0.1:8000"
NGINX_CONFIGURATION = """
daemon off;
user nobody nogroup;
pid {directory}/pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {directory}/body;
    proxy_temp_path {directory}/proxy;
    fastcgi_temp_path {directory}/fastcgi;
    uwsgi_temp_path {directory}/uwsgi;
    scgi_temp_path {directory}/scgi;
    server {{
        listen 127.0.0.1:{port};
        {block}
    }}
}}
"""
APACHE_CONFIGURATION = """
LoadModule mpm_event_module /usr/lib/apache2/modules/mod_mpm_event.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
LoadModule proxy_module /usr/lib/apache2/modules/mod_proxy.so
LoadModule proxy_http_module /usr/lib/apache2/modules/mod_proxy_http.so
ServerRoot {directory}
ServerName localhost
PidFile pid
ErrorLog "|/bin/cat"
User nobody
Group nogroup
Listen 127.0.0.1:{port}
<VirtualHost *>
    {block}
</VirtualHost>
"""


def read_documented_block(program):
    """Return the block of docs/proxy.md for `program`, which is "nginx" or "apache"."""
    [block] = re.findall(rf"```{program}\n(.*?)```", (ROOT / "docs/proxy.md").read_text(), re.DOTALL)
    return block


def build_default_block(program, directives=""):
    """Return a minimal block that strips the prefix, plus `directives`. nginx's body limit is then 1 MiB."""
    if program == "nginx":
        return f"location {PATH_PREFIX}/ {{ proxy_pass {EXAMPLE_UPSTREAM_URL}/; {directives} }}"
    return f"ProxyPass {PATH_PREFIX}/ {EXAMPLE_UPSTREAM_URL}/\n{directives}"


@contextmanager
def run_proxy(program, upstream_url, block=None):
    """Run "nginx" or "apache" with `block` (default: `build_default_block`), and yield the prefixed URL."""
    block = (block or build_default_block(program)).replace(EXAMPLE_UPSTREAM_URL, upstream_url)
    port = find_free_port()
    # Under root the workers run as `nobody`, who cannot enter pytest's temporary directory.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        path = Path(directory, "proxy.conf")
        if program == "nginx":
            template, command = NGINX_CONFIGURATION, [find_program("nginx"), "-e", "stderr", "-c", path]
        else:
            template, command = APACHE_CONFIGURATION, [find_program("apache2"), "-DFOREGROUND", "-f", path]
        path.write_text(template.format(directory=directory, port=port, block=block))
        process = Process(command, {}, Path(directory, "log")).start()
        try:
            process.wait_until(lambda: _is_listening(port))
            yield f"http://127.0.0.1:{port}{PATH_PREFIX}"
        finally:
            process.stop()
            process.kill()


def _is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0
