"""arXiv's API, as its manual describes it, on loopback."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from long_context_retrieval.dataset.sample import typeset
from scripted_models import serving

ENTRY = """<entry><id>{base}/abs/{key}</id><published>2024-01-01T00:00:00Z</published>
<title>Orchard
  study &amp; notes {key}</title><summary>On fruit.</summary><author><name>Lab A</name></author>
<link rel="alternate" href="{base}/abs/{key}"/>
<link title="pdf" href="{base}/pdf/{key}"/></entry>"""


def feed(entries, total):
    return (
        '<feed xmlns="http://www.w3.org/2005/Atom" xmlns:o="http://a9.com/-/spec/opensearch/1.1/">'
        f"<o:totalResults>{total}</o:totalResults>{entries}</feed>"
    ).encode()


@dataclass
class Request:
    path: str
    params: dict
    time: float


@dataclass
class FakeArxiv:
    keys: list
    base: str = ""
    requests: list = field(default_factory=list)
    mishaps: dict = field(default_factory=dict)
    """The (status, headers, body) to send in place of the usual reply, by request number."""

    @property
    def api_url(self):
        return f"{self.base}/api/query"

    def reply(self, target):
        url = urlsplit(target)
        params = dict(parse_qsl(url.query))
        self.requests.append(Request(url.path, params, time.monotonic()))
        if len(self.requests) in self.mishaps:
            return self.mishaps[len(self.requests)]
        if url.path.startswith("/pdf/"):
            n = self.keys.index(url.path.removeprefix("/pdf/"))
            fact = f"The old orchard in the wide valley gave us {20 + n} large baskets of fruit."
            return 200, {}, typeset("untitled", [f"Yield.\n\n{fact}"])
        page = self.keys[int(params["start"]) :][: int(params["max_results"])]
        entries = "".join(ENTRY.format(base=self.base, key=key) for key in page)
        return 200, {}, feed(entries, len(self.keys))


@contextmanager
def fake_arxiv(keys, mishaps=None):
    arxiv = FakeArxiv(keys, mishaps=mishaps or {})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = arxiv.reply(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with serving(Handler) as arxiv.base:
        yield arxiv
