"""The SQL of a cluster. `postgres.py` fills in the braces.

Each call is one message to the server, so a node that freezes never holds a transaction open.
Nothing rests on the session but speed, so a pooler in transaction mode does no harm.

Space is given back by truncating a slot, and all other rows are updated in place. Neither waits
for a vacuum. The tables' names say `shelf` for a slot, as every release must find them.
"""

LAYOUT = 1

# The SQLSTATEs that these statements raise. The other one, LV002, means that a block has declined.
OWN_STATES = "LV"
AT_THE_FENCE = "LV001"

# What a confirm rests on, whatever the server or the role has set: a commit waits for the disk and
# the standby, and the warning that this wait was cancelled reaches us.
_SAFE = """set_config('client_min_messages', 'warning', true), set_config('synchronous_commit',
    case current_setting('synchronous_commit') when 'remote_apply' then 'remote_apply'
    else 'on' end, true)"""

# Our calls have deadlines of their own. And every row is found by its key, so statistics from when
# a table was small must not make a plan that scans it.
_SETTINGS = """
select set_config(name, value, {is_local}) from (values
    ('statement_timeout', '0'), ('transaction_timeout', '0'), ('idle_session_timeout', '0'),
    ('lock_timeout', '2s'), ('default_transaction_isolation', 'read committed'), ('jit', 'off'),
    ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_sort', 'off')
) as settings (name, value) where current_setting(name, true) is not null;
"""
FOR_THE_SESSION = _SETTINGS.format(is_local="false")
# One of these begins each call that is sent as text.
ON_OWN_SESSION = f"select {_SAFE};"
ON_SHARED_SESSION = f"""
set transaction isolation level read committed; {_SETTINGS.format(is_local="true")} select {_SAFE};
"""

SESSION = "select pg_backend_pid(), current_setting('transaction_read_only') = 'on'"

TABLES = """
select pg_advisory_xact_lock(hashtext('leveret'));
create table if not exists leveret_clusters (
    id integer generated always as identity primary key,
    name text not null unique,
    layout integer not null,
    history text not null,
    secret bytea not null,
    is_seeded boolean not null,
    halted text not null default '',
    epoch bigint not null default 0,
    token bigint not null default 0,
    leader text not null default '',
    address text not null default '',
    heir text not null default '',
    renewed_at timestamptz not null default now(),
    changes bigint not null default 0,
    -- With the token in a key, a takeover waits for writes at the fence, and a renewal does not.
    unique (id, token)
);
create table if not exists leveret_terms (
    cluster integer, epoch bigint, token bigint not null,
    first_segment bigint not null, first_size bigint not null,
    primary key (cluster, epoch)
);
create table if not exists leveret_shelves (
    cluster integer, shelf integer, name text, mark bytea, size bigint,
    primary key (cluster, shelf)
);
create table if not exists leveret_nodes (
    cluster integer, name text, process bigint not null, seen_at timestamptz, report jsonb not null,
    primary key (cluster, name)
)
"""

SURVEY = """
select current_setting('fsync'), current_setting('synchronous_standby_names'),
    to_regclass('leveret_nodes') is not null
"""

CREATE = """
insert into leveret_clusters (name, layout, history, secret, is_seeded)
values ({name}, {layout}, {history}, {secret}, {is_seeded})
on conflict do nothing
"""

CLUSTER = """
select id, layout, history, secret, is_seeded, halted, epoch, token, leader, address, heir, changes,
    abs(extract(epoch from clock_timestamp() - renewed_at))::float8,
    case when changes <> {known_changes} or token <> {known_token} then (
        select coalesce(json_agg(json_build_array(name, shelf, encode(mark, 'hex'), size)), '[]')
        from leveret_shelves where cluster = c.id
    ) end,
    (
        select coalesce(json_agg(json_build_array(
            name, process, abs(extract(epoch from clock_timestamp() - seen_at)), report
        ) order by name), '[]')
        from leveret_nodes where cluster = c.id
    ),
    current_setting('fsync')
from leveret_clusters c where name = {name}
"""

TAIL_SIZE = "(select until from {slot} where mark = {mark} order by until desc limit 1)"

# A row can be visible before the standby has it. Once this commit has returned, the standby has all
# that was read. A name passes to another process only when its holder has fallen silent.
CHECK_IN = """
with noted as (
    insert into leveret_nodes as held
    select {id}, {node}, {process}, case when {running} then clock_timestamp() end, {report}::jsonb
    where {node} <> ''
    on conflict (cluster, name) do update
    set process = excluded.process, seen_at = excluded.seen_at, report = excluded.report
    where held.process = excluded.process or held.seen_at is null
        or abs(extract(epoch from clock_timestamp() - held.seen_at)) > {silent}
    returning name
)
select changes, {tail_size}, exists (select from noted) from leveret_clusters where id = {id}
"""

END_OF = """
select next.first_segment, next.first_size
from leveret_terms own
join leveret_terms next on (next.cluster, next.epoch) = (own.cluster, own.epoch + 1)
where (own.cluster, own.epoch, own.token) = ({id}, {epoch}, {token})
"""

READ = """
select data from {slot} where mark = {mark} and until > {start} and until <= greatest({end},
    (select min(until) from {slot} where mark = {mark} and until > {start}))
order by until
"""

# The body of a block. Each statement in it sees what was committed before that statement began.
ACQUIRE = """
declare
    tail leveret_shelves;
    tail_size bigint;
begin
    set local lock_timeout = '300ms';
    update leveret_clusters
    set epoch = {epoch}, token = {token}, leader = {leader}, address = {address}, heir = '',
        renewed_at = clock_timestamp(), changes = changes + 1
    where id = {id} and (epoch, token) = ({last_epoch}, {last_token}) and halted = '' and (
        {early} or leader = '' or abs(extract(epoch from clock_timestamp() - renewed_at)) > {lease}
    );
    if not found then raise sqlstate 'LV002'; end if;
    select * into tail from leveret_shelves
    where cluster = {id} and name is not null and size is null;
    if found then
        execute 'select until from leveret_shelf_' || {id} || '_' || tail.shelf
            || ' where mark = $1 order by until desc limit 1'
        into tail_size using tail.mark;
    end if;
    insert into leveret_terms values (
        {id}, {epoch}, {token}, coalesce(left(tail.name, 10)::bigint, 0), coalesce(tail_size, 0)
    );
end
"""

# A leader can freeze, or a proxy stop, between the last two packets of an append. The session then
# holds the fence's lock.
END_STALLED = """
select pg_terminate_backend(a.pid) from pg_stat_activity a
where a.usename = current_user and a.datname = current_database() and a.wait_event = 'ClientRead'
    and a.xact_start < clock_timestamp() - make_interval(secs => {lease})
    and exists (
        select from pg_locks l where l.pid = a.pid and l.relation = 'leveret_clusters'::regclass
            and l.mode in ('RowShareLock', 'RowExclusiveLock')
    )
"""

HALT = "update leveret_clusters set halted = {reason}, leader = '' where id = {id} and halted = ''"

RESUME = (
    "update leveret_clusters set halted = '', history = history || '+' || {word} where id = {id}"
)

FORGET = "delete from leveret_nodes where cluster = {id} and name = {node}"

FENCE = "id = {id} and token = {token} and changes >= {changes} and leader <> ''"

RENEW = """
update leveret_clusters set renewed_at = clock_timestamp() where {fence}
returning current_setting('fsync')
"""

RESIGN = """
update leveret_clusters set renewed_at = clock_timestamp(), leader = '', heir = {heir} where {fence}
"""

# A repeat writes too, so that its commit waits until the standby has the first try. The parameters
# are the fence's token and changes, the file's mark, where the data begins and ends, and the data.
APPEND = f"""
with fence as (select {_SAFE} from leveret_clusters where {{fence}} for key share)
insert into {{slot}} select $3::bytea, $5::bigint, $6::bytea from fence
where $4::bigint = 0 or exists (select from {{slot}} where mark = $3 and until = $4)
on conflict (mark, until) do update set until = excluded.until
"""

# Only the keys change, so the chunks are not written again. A repeat writes too.
ATTACH = """
begin
    perform from leveret_clusters where {fence} for key share;
    if not found then raise sqlstate 'LV001'; end if;
    update {slot} set mark = {mark}, until = until + {offset} where mark = {staged}
        and exists (select from {slot} where mark = {staged} and until = {size})
        and exists (select from {slot} where mark = {mark} and until = {offset})
        and not exists (select from {slot} where mark = {mark} and until > {offset});
    update {slot} set until = until where mark = {mark} and until = {offset}::bigint + {size};
    if not found then raise sqlstate 'LV001'; end if;
end
"""

CHANGE = """
begin
    update leveret_clusters set changes = {number}, is_seeded = {is_seeded}
    where {fence} and changes < {number};
    if not found then raise sqlstate 'LV001'; end if;
    update leveret_shelves set name = null, mark = null, size = null
    where cluster = {id} and name = any({names}::text[]);
    {puts}
end
"""

PUT = """
    if (select coalesce(sum(length(data)), 0) from {slot} where mark = {mark})
        < coalesce({size}, 1)
    then raise sqlstate 'LV001'; end if;
    update leveret_shelves set name = {file}, mark = {mark}, size = {size}
    where cluster = {id} and shelf = {number};
"""

# The table's lock comes first, so that the fence's is not held while a reader is waited for.
CLEAR = """
declare
    is_new boolean := not exists (
        select from leveret_shelves where (cluster, shelf) = ({id}, {number})
    );
begin
    set local lock_timeout = '50ms';
    if not is_new then
        begin
            lock table {slot};
        exception when lock_not_available then raise sqlstate 'LV002';
        end;
    end if;
    perform from leveret_clusters where {fence} for key share;
    if not found then raise sqlstate 'LV001'; end if;
    perform from leveret_shelves where (cluster, shelf) = ({id}, {number}) and name is not null;
    if found then raise sqlstate 'LV002'; end if;
    if not {keep} then
        drop table if exists {slot};
        delete from leveret_shelves where (cluster, shelf) = ({id}, {number});
    elsif is_new then
        -- By default PostgreSQL would try to compress each chunk, at half the speed.
        create table {slot} (
            mark bytea, until bigint, data bytea not null, primary key (mark, until)
        ) with (autovacuum_enabled = off, toast.autovacuum_enabled = off);
        alter table {slot} alter data set storage external;
        insert into leveret_shelves values ({id}, {number});
    else
        truncate {slot};
    end if;
end
"""

# Each row takes a page. An unlogged table costs no WAL, and is empty after a crash or a failover.
GROW_RESERVE = """
create unlogged table if not exists leveret_reserve_{id} (filler char(1000))
with (fillfactor = 10, autovacuum_enabled = off);
insert into leveret_reserve_{id} select '' from generate_series(
    1, least(({size} - pg_relation_size('leveret_reserve_{id}')) / {page}, 1024)
)
"""

DROP_RESERVE = "drop table if exists leveret_reserve_{id}"

DROP_SLOT = """
drop table if exists {slot};
delete from leveret_shelves where (cluster, shelf) = ({id}, {number})
"""

DROP = """
delete from leveret_nodes where cluster = {id};
delete from leveret_terms where cluster = {id};
delete from leveret_clusters where id = {id}
"""
