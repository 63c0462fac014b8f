"""A registry with one image, `team/trainer:1`, behind a password. Run as: registry.py ROOTFS PORT USER:PASSWORD"""

import base64
import gzip
import hashlib
import http.server
import json
import subprocess
import sys

OCI = "application/vnd.oci.image"
BLOBS = {}


def stored(data, kind):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    BLOBS[digest] = data
    return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}


def manifest_of(rootfs):
    # Without Python, whose files would take most of the pull's time.
    layer = subprocess.check_output(["tar", "-C", rootfs, "--exclude=python*", "-c", "."])
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": architecture, "os": "linux", "config": {"Env": ["GREETING=image"]}, "rootfs": layers}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": stored(json.dumps(config).encode(), "config.v1+json"),
        "layers": [stored(gzip.compress(layer, 1), "layer.v1.tar+gzip")],
    }
    return stored(json.dumps(manifest).encode(), "manifest.v1+json")["digest"]


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Clients try TLS first, which would fill the log with its bytes."""

    def do_GET(self):
        name = MANIFEST if self.path == "/v2/team/trainer/manifests/1" else self.path.rpartition("/")[2]
        allowed = self.headers["Authorization"] == f"Basic {base64.b64encode(sys.argv[3].encode()).decode()}"
        body = BLOBS.get(name, b"") if allowed else b""
        self.send_response(401 if not allowed else 200 if body or self.path == "/v2/" else 404)
        self.send_header("WWW-Authenticate", 'Basic realm="lab"')
        self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", name)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815


if __name__ == "__main__":
    MANIFEST = manifest_of(sys.argv[1])
    server = http.server.ThreadingHTTPServer(("10.77.0.1", int(sys.argv[2])), Handler)  # the login node's address
    print("ready", flush=True)
    server.serve_forever()
