"""Throw-away authorities and certificates, from the openssl command."""

import subprocess


def _openssl(folder, name, *arguments):
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    files = "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"
    command = ["openssl", *new.split(), *files, *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return str(folder / f"{name}.pem"), str(folder / f"{name}.key")


def issue(folder, authority, names="DNS:disagg"):
    """The paths of a certificate for these names, its key, and its new authority's certificate."""
    ca, ca_key = _openssl(folder, authority, "-addext", "keyUsage=keyCertSign")
    extensions = "-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"
    return *_openssl(folder, f"{authority}-leaf", "-CA", ca, "-CAkey", ca_key, *extensions), ca


def cluster_tls(files):
    return dict(zip(("cluster_tls_cert", "cluster_tls_key", "cluster_tls_ca"), files, strict=True))
