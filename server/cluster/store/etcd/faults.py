"""What each of etcd's errors means, by who must act. No I/O.

They are told apart by their text, as etcd's own client does: one code covers several.
"""

from bucketwheel.server.cluster.store.base import (
    LeaseGone,
    Refused,
    StoreError,
    Unreachable,
)


class NotDone(Unreachable):
    """This member surely did nothing, so even a transaction may be sent again."""


class Absent(NotDone):
    """No connection could be made."""


class Unfit(Refused):
    """What is at this URL cannot be used. The others may yet serve."""


class NotEtcd(Unfit):
    """It is a member of some other etcd."""


class LoginNeeded(Refused):
    """There was no token, or it has run out."""


class LoginNotNeeded(Refused):
    """etcd has no users."""


class Compacted(StoreError):
    """The history that was asked for is gone."""


NOT_AN_ETCD = (
    "Check that --etcd names client URLs, of etcd 3.4 or later, with --enable-grpc-gateway on."
)
LIMITS = "Leave etcd's --max-txn-ops and --max-request-bytes at their defaults or above."
GIVE_A_USER = "Give --etcd-user and --etcd-password-file."

MEANINGS: dict[str, tuple[type[Exception], str]] = {
    "etcdserver: no leader": (NotDone, ""),
    "too many requests": (NotDone, ""),
    "raft proposal dropped": (NotDone, ""),
    "rpc not supported for learner": (NotDone, ""),  # From 3.6, these two come with status 400.
    "etcdserver: not capable": (NotDone, ""),
    "requested lease not found": (LeaseGone, ""),
    "required revision has been compacted": (Compacted, ""),
    "duplicate key given": (ValueError, "A transaction may change each key only once."),
    "user name is empty": (LoginNeeded, GIVE_A_USER),
    "invalid auth token": (LoginNeeded, ""),
    "revision of auth store is old": (LoginNeeded, ""),
    "authentication is not enabled": (LoginNotNeeded, ""),
    "authentication failed": (Refused, "Check --etcd-user and --etcd-password-file."),
    "permission denied": (
        Refused,
        "Give the user's role the prefix: "
        "`etcdctl role grant-permission ROLE --prefix=true readwrite {root}`.",
    ),
    "CommonName of client": (
        Refused,
        "With users on, etcd's gateway needs an --etcd-cert that has no common name.",
    ),
    "database space exceeded": (
        Refused,
        "etcd is full. Run `etcdctl compact REVISION`, `etcdctl defrag --cluster` and "
        "`etcdctl alarm disarm`, and start etcd with --auto-compaction-retention=10m.",
    ),
    "too many operations": (Refused, LIMITS),
    "request is too large": (Refused, LIMITS),
    "larger than max": (Refused, LIMITS),
    "corrupt cluster": (Refused, "See `etcdctl alarm list`."),
    "HTTP request to an HTTPS server": (Unfit, "Begin the URLs in --etcd with https://."),
}
BUSY_STATUSES = {408, 429, 499, *range(500, 600)}


def fault(url: str, root: str, message: str, status: int = 503) -> Exception:
    """The exception for an error that the member at this URL gave."""
    said = f"etcd at {url} said {message.strip()[:200]!r}"
    for sign, (kind, advice) in MEANINGS.items():
        if sign in message:
            return kind(f"{said}. {advice.format(root=root)}" if advice else said)
    if status in BUSY_STATUSES:
        return Unreachable(said)
    if message.startswith("etcdserver:"):
        return Refused(said)
    return Unfit(f"{url} does not answer as etcd does (HTTP status {status}). {NOT_AN_ETCD}")
