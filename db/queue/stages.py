"""Job kinds and stages. A job has one kind, and moves through the stages of that kind in order."""

from enum import StrEnum

from brainsieve.schema.jobs import JobKind, JobState

STOPPED_STATES = (JobState.FAILED, JobState.CANCELLED)  # no scheduler changes these


class JobStage(StrEnum):
    """The values of `jobs.stage`. Each stage is one Celery task."""

    DISCOVER = "discover"
    SEGMENT = "segment"
    EXTRACT = "extract"
    CLASSIFY = "classify"
    FOLLOW = "follow"
    EXPORT = "export"
    ADAPT = "adapt"
    TOOL = "tool"

    @property
    def kind(self) -> JobKind:
        return next(kind for kind, stages in STAGES_BY_KIND.items() if self in stages)

    @property
    def later_stages(self) -> tuple[JobStage, ...]:
        """The stages that the job runs after this one, in order."""
        stages = STAGES_BY_KIND[self.kind]
        return stages[stages.index(self) + 1 :]

    @property
    def queue_stage(self) -> JobStage:
        """The stage whose Celery queue carries this stage's messages."""
        return _SHARED_QUEUES.get(self, self)


STAGES_BY_KIND = {
    JobKind.DISCOVERY: (JobStage.DISCOVER,),
    JobKind.ANALYSIS: (JobStage.SEGMENT, JobStage.EXTRACT, JobStage.CLASSIFY),
    JobKind.FOLLOW_UP: (JobStage.FOLLOW,),
    JobKind.COHORT_EXPORT: (JobStage.EXPORT,),
    JobKind.ADAPTATION: (JobStage.ADAPT,),
    JobKind.TOOL: (JobStage.TOOL,),
}
# Stages without a queue of their own. An export reads the sources, as the workers of `SEGMENT` do.
_SHARED_QUEUES = {
    JobStage.FOLLOW: JobStage.EXTRACT,
    JobStage.EXPORT: JobStage.SEGMENT,
    JobStage.ADAPT: JobStage.EXTRACT,
}
ANALYSIS_STAGES = STAGES_BY_KIND[JobKind.ANALYSIS]
# The stages that a cluster must serve. `TOOL` is optional, and has a queue for each tool instead.
QUEUE_STAGES = tuple(stage for stage in JobStage if stage.queue_stage is stage and stage is not JobStage.TOOL)
TOOL_QUEUE_PREFIX = f"{JobStage.TOOL}."  # before a tool's name, in a queue's name and in a worker's `stages`
