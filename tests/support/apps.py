"""Small apps that many tests start from."""

from bucketwheel.server import Accept, App


def app_with_login(**options):
    """An app whose first line is the device's id, answered by OK. It has no message hook yet."""
    app = App(**options)
    app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))
    return app


def echo(app, gate=None):
    """Make app echo every frame, and return the list in which it notes those it has finished.

    A frame that starts with "wait" first waits at the gate, and one that starts with "fail" raises.
    """
    handled = []

    @app.message
    def message(device, frame):
        if frame.startswith(b"wait"):
            gate.wait()
        if frame.startswith(b"fail"):
            raise ValueError("the handler failed")
        handled.append(frame)
        return frame

    return handled


def one_way(app, gate=None):
    """Make app reply to no frame, and return the list in which it notes those it has finished."""
    handled = []

    @app.message
    def message(device, frame):
        if frame.startswith(b"wait"):
            gate.wait()
        handled.append(frame)

    return handled


def echo_app(gate=None, **options):
    app = App(**options)
    echo(app, gate)
    return app


def note_errors(app, reply=b"ERR"):
    """Give app an error hook, and return the list in which it notes (frame, error)."""
    errors = []

    @app.error
    def error(connection, frame, error):
        errors.append((frame, error))
        return reply

    return errors


def note_disconnects(app):
    """Give app a disconnect hook, and return the list in which it notes (device id, reason)."""
    disconnects = []
    app.disconnect(lambda device, reason: disconnects.append((device.id, reason)))
    return disconnects


def note_changes(app, changes=None, label=None):
    """Give app both hooks, and return the list in which they note (device id, is online)."""
    changes = [] if changes is None else changes
    extra = () if label is None else (label,)
    app.online(lambda device: changes.append((device.id, True, *extra)))
    app.disconnect(lambda device, reason: changes.append((device.id, False, *extra)))
    return changes
