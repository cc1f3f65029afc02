from streamens.storage import container


class InMemorySegments(dict):
    """Encoded segments by name, with the callbacks of `get_state` and `restore_state`."""

    def write(self, state):
        name = str(len(self))
        self[name] = container.encode(state)
        return name

    def read(self, name):
        return container.decode(self[name], name)
