"""The help texts, the default values, and the flags that library messages name."""

import ast
import inspect
from pathlib import Path

import click
import pytest

import vecpact
from vecpact.cli import main
from vecpact.cli.flags import format_flag, format_flag_or_request_field
from vecpact.exporter.triton_repository import write_repository
from vecpact.index.stores.options import CollectionKeywords
from vecpact.proxy.addresses import ListenOptions
from vecpact.proxy.options import ProxyOptions
from vecpact.proxy.runner import run_proxy
from vecpact.server.runner import serve

# The parameter names of the calls whose first argument is not a string literal, by the source of that argument.
NAMES_BY_EXPRESSION = {
    "name": sorted(CollectionKeywords.__optional_keys__),
    "f'fields.{role}'": ["fields.id", "fields.text", "fields.title"],
    "f'{role}_prompt'": ["query_prompt", "document_prompt"],
}


def list_commands(command=main):
    """Return `command` and all of its subcommands."""
    commands = [command]
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            commands += list_commands(subcommand)
    return commands


def list_flags():
    flags = set()
    for command in list_commands():
        for parameter in command.params:
            flags.update(parameter.opts, parameter.secondary_opts)
    return flags


def iter_format_parameter_calls():
    """Yield the location and the argument nodes of each call of `format_parameter` in the package."""
    for path in Path(vecpact.__file__).parent.rglob("*.py", recurse_symlinks=True):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "format_parameter":
                yield f"{path}:{node.lineno}", node.args


def test_each_parameter_in_a_library_message_has_a_flag():
    existing_flags = list_flags()
    calls = list(iter_format_parameter_calls())
    assert len(calls) > 50

    for location, (name_node, *value_nodes) in calls:
        if isinstance(name_node, ast.Constant):
            names = [name_node.value]
        else:
            assert ast.unparse(name_node) in NAMES_BY_EXPRESSION, location
            names = NAMES_BY_EXPRESSION[ast.unparse(name_node)]
        values = [node.value for node in value_nodes if isinstance(node, ast.Constant)]
        for name in names:
            assert format_flag(name, *values).split()[0] in existing_flags, location


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["text_field"], "--text-field"),
        (["embedder"], "--model"),
        (["fields.text"], "--text-field"),
        (["repair", True], "--repair"),
        (["dtype", "float32"], "--dtype float32"),
        (["max_drop", 1], "--max-drop 1"),
        (["label_fields.label", "is match"], "--label-field 'is match'"),
        (["media", False], "--no-media"),
        (["chunk_tokens", None], "--no-chunk"),
    ],
)
def test_format_flag(arguments, expected):
    assert format_flag(*arguments) == expected


def test_server_messages_name_request_fields_and_not_flags():
    assert format_flag_or_request_field("k") == "k"
    assert format_flag_or_request_field("dtype", "float32") == "--dtype float32"


@pytest.mark.parametrize("command", list_commands(), ids=lambda command: command.name)
def test_each_parameter_has_help_with_its_default(command):
    assert command.help
    context = click.Context(command, show_default=True)
    for parameter in command.params:
        assert parameter.help, parameter.name
        if isinstance(parameter, click.Option) and not (parameter.required or parameter.is_flag):
            assert "default" in parameter.get_help_extra(context), parameter.name


@pytest.mark.parametrize(
    ("command_path", "function"),
    [
        ("export", vecpact.export),
        ("engine", vecpact.build_engine),
        ("search", vecpact.Index.search),
        ("eval", vecpact.evaluate),
        ("migrate cutover", vecpact.Migration.cutover),
        ("sdg", vecpact.sdg),
        ("prep", vecpact.prep),
        ("serve", serve),
        ("proxy", run_proxy),
        ("proxy", ListenOptions),
        ("proxy", ProxyOptions),
        ("triton", write_repository),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_command_has_the_defaults_of_its_library_function(command_path, function):
    command = main
    for name in command_path.split():
        command = command.commands[name]
    function_parameters = inspect.signature(function).parameters

    compared_names = []
    for option in command.params:
        if option.name in function_parameters and isinstance(option.default, str | int | float):
            assert option.default == function_parameters[option.name].default, option.name
            compared_names.append(option.name)
    assert compared_names
