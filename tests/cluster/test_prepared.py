import psycopg

from leveret.broker.cluster.prepared import Prepared


def test_a_statement_works_in_a_session_that_lacks_it_or_has_it_already(postgres):
    with psycopg.connect(postgres.new_database(), autocommit=True) as connection:
        connection.execute("create table t (data bytea)")
        text = b"insert into t values ($1::bytea)"
        first, second = Prepared(connection.pgconn, text), Prepared(connection.pgconn, text)
        assert first.run([b"1"]) == 1
        second.forget()
        assert first.run([b"2"]) == first.run([b"3"]) == 1
        assert connection.execute("select * from t").fetchall() == [(b"1",), (b"2",), (b"3",)]
