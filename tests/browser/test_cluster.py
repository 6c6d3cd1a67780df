"""The console through a standby."""

from playwright.sync_api import expect

from tests.support.cluster import Cluster
from tests.support.postgres import Postgres


def test_the_overview_lists_the_nodes_and_a_takeover_logs_nobody_out(open_console, tmp_path):
    with Postgres() as postgres, Cluster(tmp_path, postgres.new_database()) as cluster:
        leader, standby, third = cluster.start(["one", "two", "three"])
        third.stop()
        console = open_console(standby)
        console.log_in("guest", "guest")
        for name, role in (("one", "leader"), ("two", r"standby 0."), ("three", "down")):
            row = console.page.get_by_role("row", name=f"{name} {role}")
            expect(row).to_be_visible()
        leader.kill()
        expect(console.toasts).to_have_text("Node two has taken over from one.", timeout=45_000)
        expect(console.page.get_by_role("row", name="two leader")).to_be_visible()
        expect(console.main.get_by_role("alert")).to_contain_text("No standby is running")
        console.page.close()
