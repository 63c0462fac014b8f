"""`traingate schema`."""

import click


@click.command()
def schema() -> None:
    """Print the suite file's JSON Schema, for editors."""
    from traingate.suite.schema import schema_text

    click.echo(schema_text(), nl=False)


COMMANDS = [schema]
