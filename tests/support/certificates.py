"""A throw-away certificate authority, and the files and contexts that come from it."""

import functools
import ssl

import trustme


@functools.cache
def authority():
    return trustme.CA(key_type=trustme.KeyType.ECDSA)


def write_server_files(folder, common_name="server"):
    """Write a certificate and its key, and return the settings that name them."""
    issued = authority().issue_cert("localhost", "127.0.0.1", common_name=common_name)
    settings = {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
    issued.cert_chain_pems[0].write_to_path(settings["tls_cert"])
    issued.private_key_pem.write_to_path(settings["tls_key"])
    return settings


def write_authority(folder):
    authority().cert_pem.write_to_path(folder / "ca.pem")
    return folder / "ca.pem"


@functools.cache
def client_context(common_name=None, issuer=None, version=ssl.TLSVersion.MAXIMUM_SUPPORTED):
    """Trusts the authority. With a common name, it has a client certificate too."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = version
    authority().configure_trust(context)
    if common_name:
        issued = (issuer or authority()).issue_cert("device.example", common_name=common_name)
        issued.configure_cert(context)
    return context
