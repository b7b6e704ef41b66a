"""An adapter for the pipeline contract. Fill in each method, then: mlconform run FILE:MyAdapter

It translates the suite's calls, and repairs nothing that the framework lacks. Each capability that
you declare turns on more checks, and the run then names the methods that it needs.
"""

from collections.abc import Collection, Sequence

from mlconform.contracts.pipeline import Arrays, Pipeline, PipelineAdapter, Reader, Recipe


class MyReader(Reader):
    def read(self) -> Arrays | None:
        raise NotImplementedError("Return the next row or batch by column, or None at the end.")

    def close(self) -> None:
        raise NotImplementedError("End the iterator in your framework's way, or drop it.")


class MyPipeline(Pipeline):
    def __init__(self, recipe: Recipe) -> None:
        # Without capabilities, the source is a Table of tuples, and there are no stages.
        raise NotImplementedError("Build recipe.source, and then each of recipe.stages.")

    def iterate(self, epochs: int) -> MyReader:
        raise NotImplementedError("Make a new iterator, and return a MyReader of it.")


class MyAdapter(PipelineAdapter):
    packages: Sequence[str] = ()  # Your distribution first: its version goes into the report.
    capabilities: Collection[str] = ()  # Such as "map", "batch" and "shuffle".

    def build(self, recipe: Recipe) -> MyPipeline:
        return MyPipeline(recipe)
