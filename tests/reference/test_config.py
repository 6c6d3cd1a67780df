"""Configuration files against the code with which RabbitMQ reads them at its start."""

import random

import pytest

from leveret.broker.config.assignments import ConfigError
from leveret.broker.config.conf_file import read_conf
from tests.reference.erlang import erlang_map
from tests.unit.test_config_meaning import CASES, REFUSED, VARIABLES, as_far_as, lay_out

SETTINGS_OF_FOLDER = """
    Bytes = fun(Size) -> element(2, rabbit_resource_monitor_misc:parse_information_unit(Size)) end,
    Shown = fun
        (vm_memory_high_watermark, {absolute, Size}) -> Bytes(Size);
        (disk_free_limit, Size) -> Bytes(Size);
        (cluster_name, Name) -> unicode:characters_to_binary(Name);
        (ssl_options, Options) -> proplists:get_keys(Options);
        (_, List) when is_list(List) -> lists:sort(List);
        (_, Other) -> Other
    end,
    fun([Folder, Names]) ->
        ok = file:set_cwd(Folder),
        Unset = fun({Key, _}) -> application:unset_env(rabbit, Key, [{persistent, true}]) end,
        lists:foreach(Unset, application:get_all_env(rabbit)),
        try rabbit_prelaunch_conf:setup(#{
            os_type => os:type(),
            plugins_path => os:getenv("ERL_LIBS"),
            main_config_file => filename:absname("rabbitmq"),
            additional_config_files => filename:absname("conf.d/*.conf"),
            advanced_config_file => filename:absname("advanced.config")
        }) of
            ok -> maps:from_list([
                {Key, Shown(Key, application:get_env(rabbit, Key, null))}
                || Key <- lists:map(fun binary_to_atom/1, Names)
            ])
        catch
            throw:_ -> refused
        end
    end
"""
KEYS_OF_FILE = """
    fun(Path) ->
        case cuttlefish_conf:files([binary_to_list(Path)]) of
            {errorlist, _} -> refused;
            Conf -> maps:from_list([
                {list_to_binary(lists:join(".", Key)), unicode:characters_to_binary(Value)}
                || {Key, Value} <- Conf
            ])
        end
    end
"""
PIECES = ["a", "é", " ", "\t", "'", "'", "'''", '"', "\\", "#", "=", "\n", "\nb = ", "\nk=", "$"]


@pytest.mark.timeout(600)
def test_the_expected_meanings_are_rabbitmqs(tmp_path):
    inputs = [
        [lay_out(tmp_path / str(number), files), [] if expected == REFUSED else list(expected)]
        for number, (files, expected) in enumerate(CASES)
    ]
    answers = erlang_map(SETTINGS_OF_FOLDER, inputs, tmp_path, VARIABLES)
    pairs = zip(CASES, answers, strict=True)
    assert [(case, answer) for case, answer in pairs if as_far_as(case[1], answer) != case[1]] == []


@pytest.mark.timeout(600)
def test_random_files_that_rabbitmq_takes_are_read_alike(tmp_path):
    chance = random.Random(1)
    paths = [tmp_path / f"{number}.conf" for number in range(10_000)]
    for path in paths:
        path.write_text(f"k = {''.join(chance.choices(PIECES, k=chance.randint(1, 9)))}\n")
    answers = erlang_map(KEYS_OF_FILE, list(map(str, paths)), tmp_path)
    taken = {path: keys for path, keys in zip(paths, answers, strict=True) if keys != REFUSED}
    assert len(taken) > 3000
    assert {path.read_text(): keys for path, keys in taken.items() if keys_of(path) != keys} == {}


def keys_of(path):
    try:
        settings = read_conf([path], {}, [], errors := [])
        if errors:
            raise errors[0]
        return {each.key: each.text for each in settings}
    except ConfigError:
        return REFUSED
