"""The app's templates, and whether a job that was made elsewhere, or earlier, fits them."""

from collections.abc import Mapping

from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.server.jobs.errors import BadJob, WrongState
from bucketwheel.server.jobs.messages import Open
from bucketwheel.server.jobs.model import Lives
from bucketwheel.server.jobs.placement import Dispatch
from bucketwheel.server.jobs.templates import Template, Values


class TemplateCatalogue:
    def __init__(
        self, templates: Mapping[str, Template], dispatch: Dispatch | None, has_lasting_ids: bool
    ) -> None:
        self.templates = dict(templates)
        self.dispatch = dispatch
        self.has_lasting_ids = has_lasting_ids

    def named(self, name: str) -> Template:
        if name not in self.templates:
            raise BadJob(
                f"The app has no job named {name!r}.{did_you_mean(name, self.templates)} "
                f"It has: {', '.join(self.templates) or 'none; add one with @app.job'}."
            )
        return self.templates[name]

    def fit(self, job: Open, lives: Lives) -> tuple[Template, Values]:
        """Its template and shared arguments. Raises a JobError if none of `lives` can run it."""
        template = self.named(job.name)
        if template.is_per_device != job.is_per_device:
            raise WrongState(f"{job.name} has gained or lost partitions=. Submit it afresh.")
        if job.is_per_device and not (self.has_lasting_ids or job.lives.items() & lives.items()):
            raise WrongState("Its devices were connections to an earlier server. Submit it afresh.")
        return template, template.arguments(job.parameters)
