"""`seawall fetch`: bring a job's output to this machine."""

import json
from pathlib import Path

import click

from seawall.api.job import Job
from seawall.api.status import Phase
from seawall.cli.cluster import identity_option, job_command
from seawall.cli.inputs import json_option
from seawall.client import Client
from seawall.client.output import is_final
from seawall.telemetry.formatting import counted, printable, size


@click.command("fetch")
@job_command
@click.argument("destination", metavar="DEST", type=click.Path(file_okay=False, path_type=Path))
@identity_option
@json_option
def command(client: Client, name: str, destination: Path, as_json: bool) -> None:
    """Download the files that a job wrote to job.output_dir.

    A job that is running or has failed gives them as they were at its latest save. They go into the
    directory DEST, and replace files of the same name. The store's keys come from the job's Secret. Where
    there is none, or you may not read it, they come from the environment.

    \b
    Example:
      seawall fetch digits ./output
      tensorboard --logdir ./output
    """
    job = client.get(name)
    sizes = {str(file): file.stat().st_size for file in client.fetch(job, destination)}
    if as_json:
        listed = [{"path": path, "size_bytes": size_bytes} for path, size_bytes in sizes.items()]
        click.echo(
            json.dumps({"uri": job.status.output_uri, "final": is_final(job), "files": listed}, indent=2)
        )
    elif sizes:
        when = "" if is_final(job) else ", as of the job's latest save"
        click.echo("\n".join(map(printable, sizes)))
        click.echo(f"Fetched {counted(len(sizes), 'file')}, {size(sum(sizes.values()))}{when}.")
    if not sizes:
        raise click.ClickException(printable(_explain_nothing(job)))


def _explain_nothing(job: Job) -> str:
    assert job.spec.checkpoint is not None
    name, phase, recovery = job.metadata.name, job.status.phase or Phase.PENDING, job.status.recovery
    export = f" `seawall checkpoints export {job.spec.checkpoint.uri}` gets its newest checkpoint's model."
    if not (job.status.checkpoint and job.status.checkpoint.step):
        export = ""
    if is_final(job):
        former = (
            " Any files of an earlier ending are below `former/` in its store." if job.status.edits else ""
        )
        return f"Job {name} wrote nothing to job.output_dir.{former}{export}"
    if recovery and recovery.roster and recovery.mode is None:
        return f"Job {name} is {phase}, and a plain script's output is stored only when it succeeds."
    return f"Job {name} is {phase}, and no save of it has had a file in job.output_dir.{export}"
