"""The part of Cloud Storage's JSON API that gcsfs, TensorStore and Orbax use, on loopback."""

import contextlib
import email
import itertools
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

GENERATIONS = itertools.count(1)
FAILING = "failing"  # This object lists endings of names, and an upload to such a name gets a 503.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        name, query = self.parse()
        objects = self.server.objects
        if name is None:
            return self.reply(200, dict(kind="storage#bucket", name="bucket"))
        if not name:
            return self.reply(200, self.listing(query))
        if name not in objects:
            return self.reply(404, dict(error=dict(code=404, message="Not Found")))
        if query.get("alt") != "media":
            return self.reply(200, self.describe(name))
        data, generation = objects[name]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, data, headers)
        start, part = int(span[1]), data[int(span[1]) : int(span[2] or len(data)) + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return self.reply(206, part, headers)

    def do_POST(self):
        _, query = self.parse()
        name, data = query.get("name"), self.rfile.read(int(self.headers["Content-Length"]))
        if query.get("uploadType") == "resumable" and "upload_id" not in query:
            name = name or json.loads(data)["name"]
            self.server.uploads[key := str(next(GENERATIONS))] = (name, bytearray())
            location = f"http://{self.headers['Host']}{self.path}&upload_id={key}"
            return self.reply(200, {}, dict(Location=location))
        if "upload_id" in query:
            name, whole = self.server.uploads[query["upload_id"]]
            whole += data
            if self.headers["Content-Range"].endswith("/*"):
                return self.reply(308, b"", dict(Range=f"bytes=0-{len(whole) - 1}"))
            data = bytes(whole)
        elif query.get("uploadType") == "multipart":
            header = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, content = email.message_from_bytes(header + data).get_payload()
            name, data = json.loads(about.get_payload())["name"], content.get_payload(decode=True)
        if name.endswith(tuple(self.server.objects.get(FAILING, (b"",))[0].decode().split())):
            return self.reply(503, dict(error=dict(code=503, message="Service Unavailable")))
        held = self.server.objects.get(name, (b"", 0))[1]
        if int(query.get("ifGenerationMatch", held)) != held:
            return self.reply(412, dict(error=dict(code=412, message="Precondition Failed")))
        self.server.objects[name] = (data, next(GENERATIONS))
        return self.reply(200, self.describe(name))

    do_PUT = do_POST

    def do_DELETE(self):
        self.reply(204 if self.server.objects.pop(self.parse()[0], None) else 404, b"")

    def parse(self):
        url = urlsplit(self.path)
        name = re.search(r"/b/bucket/o/?(.*)", url.path)
        return name and unquote(name[1]), dict(parse_qsl(url.query))

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(x for x in list(self.server.objects) if x.startswith(prefix)):
            head, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                folders.add(f"{prefix}{head}/")
            else:
                with contextlib.suppress(KeyError):
                    items.append(self.describe(name))
        return dict(kind="storage#objects", items=items, prefixes=sorted(folders))

    def describe(self, name):
        data, generation = self.server.objects[name]
        numbers = dict(size=len(data), generation=generation, metageneration=1)
        times = dict.fromkeys(["updated", "timeCreated"], "2026-01-01T00:00:00.000Z")
        texts = dict(kind="storage#object", bucket="bucket", name=name)
        return texts | times | {key: str(x) for key, x in numbers.items()}

    def reply(self, status, body, headers=()):
        kind = "application/json" if isinstance(body, dict) else "application/octet-stream"
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response(status)
        for key, value in dict(
            headers, **{"Content-Length": len(body), "Content-Type": kind}
        ).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(empty_folder):
    """Gives gs://bucket's objects, and an environment in which no client looks anywhere else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.uploads = {}, {}
        address = f"127.0.0.1:{server.server_port}"
        env = {k: v for k, v in os.environ.items() if not re.match("(?i)GOOGLE|.*_PROXY", k)}
        env |= dict.fromkeys(
            ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{address}"
        )
        env |= {f"GCE_METADATA_{x}": address for x in ("HOST", "ROOT", "IP")}
        env |= dict(NO_GCE_CHECK="true", CLOUDSDK_CONFIG=str(empty_folder), FSSPEC_GCS_TOKEN="anon")
        env |= dict(GOOGLE_AUTH_TOKEN_FOR_TESTING="none", TENSORSTORE_GCS_BACKEND="gcs")
        env |= dict(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.objects, env
        finally:
            server.shutdown()
