"""An adapter whose every text would be markup somewhere."""

from toys.sound import Full, ToyAverage

MARKUP = '</pre><script>document.title="ran"</script><img src=x> ]]> &amp; ``` | **b** \\| "q" é'
TEXT = f"{MARKUP}\n# heading \x1b[31m\x00\ud800"


class Diverges(ToyAverage):
    def update(self):
        super().update()
        super().update()

    def save(self, folder):
        raise ValueError(TEXT)


class Hostile(Full):
    packages = (MARKUP,)
    devices = ("cpu", "gpu")
    average_class = Diverges

    def why_absent(self, device):
        return TEXT if device == "gpu" else None
