"""Throwaway TLS certificates, made with the openssl command."""

import ssl
import subprocess

_NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]


def openssl(*arguments):
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


class Authority:
    """Its own certificate is `ca.pem` in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self._make("ca", f"/CN={folder.name}", "-addext", "keyUsage=critical,keyCertSign")

    def _make(self, name, subject, *options, days=2):
        files = ["-out", self.folder / f"{name}.pem", "-keyout", self.folder / f"{name}.key"]
        openssl(
            "req", "-x509", *_NEW_KEY, "-days", days, "-utf8", "-subj", subject, *files, *options
        )

    def issue(self, name, subject, alternative_names, days=2):
        """Writes NAME.pem and NAME.key."""
        self._make(
            name,
            subject,
            *("-CA", self.folder / "ca.pem", "-CAkey", self.folder / "ca.key"),
            *("-addext", "basicConstraints=CA:FALSE"),
            *("-addext", f"subjectAltName={alternative_names}"),
            days=days,
        )

    def issue_through_an_intermediate(self, name, alternative_names):
        """Returns that authority, whose folder has the files. NAME.pem is the chain."""
        folder = self.folder / "intermediate"
        folder.mkdir()
        middle = Authority(folder)
        signer = ["-CA", self.folder / "ca.pem", "-CAkey", self.folder / "ca.key"]
        subject = ["-key", folder / "ca.key", "-subj", "/CN=intermediate"]
        openssl("req", "-x509", *subject, *signer, "-out", folder / "ca.pem")
        middle.issue(name, f"/CN={name}", alternative_names)
        with open(folder / f"{name}.pem", "a") as chain:
            chain.write((folder / "ca.pem").read_text())
        return middle

    def client_context(self, name=None, issuer=None):
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        if name:
            folder = (issuer or self).folder
            context.load_cert_chain(folder / f"{name}.pem", folder / f"{name}.key")
        return context
