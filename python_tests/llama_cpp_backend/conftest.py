import ggml
import pytest
from programs import counts_in


class Context:
    """The back end as one llama.cpp context has it."""

    def __init__(self, capfd):
        self.handle, self._capfd = ggml.call("backend_init_by_name", b"SFI", None), capfd
        if self.handle:
            ggml.set_threads(self.handle, 2)

    def close(self):
        """Returns the counts that it logs at its end."""
        ggml.call("backend_free", self.handle)
        self.handle = None
        return counts_in(self._capfd.readouterr().err)


@pytest.fixture
def start(monkeypatch, capfd):
    contexts = []

    def start(settings=""):
        monkeypatch.setenv("SFI_SETTINGS", settings)
        contexts.append(Context(capfd))
        return contexts[-1]

    yield start
    for context in contexts:
        ggml.call("backend_free", context.handle)
