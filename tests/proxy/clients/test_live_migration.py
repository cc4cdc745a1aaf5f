"""All applications keep writing and searching on two replicas while their collections are migrated."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

import vecpact

from helpers.applications.registry import APPLICATION_NAMES, is_installed, open_application
from helpers.applications.workload import Workload, assert_searchable, make_note, wait_for_cycles
from helpers.fake_embedder import FakeEmbedder
from helpers.proxy import run_proxy

NOTE_COUNT = 12


class Deployment:
    """One running application, and the operator's direct access to its collection."""

    def __init__(self, name, settings, workload, index):
        self.name = name
        self.settings = settings
        self.workload = workload
        self.index = index
        self.migration = vecpact.Migration(index)

    def check_new_client(self):
        """Check that another instance of the application accepts the collection's schema, and can search."""
        with open_application(self.name, self.settings) as application:
            assert application.search_notes("any text", "red") + application.search_notes("any text", "blue")

    def check_collection(self, model):
        """Check that exactly the acknowledged notes are stored, each with the vector that `model` gives its text."""
        application = self.workload.application
        notes = self.workload.notes.values()
        assert application.list_texts() == {note.id: note.text for note in notes}
        for note in notes:
            assert_searchable(application, note)

        assert self.index.contract == model.contract
        result = vecpact.audit(self.index, reembed=True)
        assert (result.points, result.embedded, result.left) == (len(notes), len(notes), 0)


def use_collection_as_model(name, settings):
    """Create the application's collection, and return settings that have its name as the model's name."""
    with open_application(name, settings) as application:
        application.write_notes([make_note(0)])
    collection = settings.collection
    return replace(settings, document_model=f"{collection}-passage", query_model=f"{collection}-query")


@pytest.fixture
def deploy_applications(upstream, collection_name, make_settings, monkeypatch):
    """A context manager that runs every application on two replicas with the same models. Yields the Deployments."""

    @contextmanager
    def run_deployments(models, *, is_model_named_by_collection=False):
        with ExitStack() as stack:
            address = upstream.address
            replicas = [
                stack.enter_context(run_proxy(address.url, models, qdrant_grpc_port=address.grpc_port))
                for _ in range(2)
            ]
            deployments = []
            for name in filter(is_installed, APPLICATION_NAMES):
                # One replica embeds and the other stores, so the two may have read different states.
                replicas.reverse()
                settings = make_settings(replicas[0], f"{collection_name}-{name}", replicas[1].embeddings_url)
                if is_model_named_by_collection:
                    settings = use_collection_as_model(name, settings)
                workload = Workload(stack.enter_context(open_application(name, settings)), NOTE_COUNT)
                index = stack.enter_context(vecpact.Index.open(f"{address.url}/{settings.collection}", models))
                deployments.append(Deployment(name, settings, workload, index))

            # Before it drops a vector, `finish` waits ten seconds, in which the writes in progress end.
            workloads = [deployment.workload for deployment in deployments]
            monkeypatch.setattr(
                "vecpact.index.stores.server_admin.CollectionAdmin.wait_for_flush", lambda _: wait_for_cycles(workloads)
            )
            yield deployments

    return run_deployments


@contextmanager
def run_workloads(deployments):
    with ExitStack() as stack:
        for deployment in deployments:
            stack.enter_context(deployment.workload.run_in_background())
        yield


def run_step(deployments, step):
    """Apply a step to the migration of each collection, and then wait until each application has worked with it."""
    with ThreadPoolExecutor(len(deployments)) as executor:
        list(executor.map(step, [deployment.migration for deployment in deployments]))
    wait_for_cycles([deployment.workload for deployment in deployments])


def check_new_clients(deployments):
    for deployment in deployments:
        deployment.check_new_client()


def run_cutover(migration):
    migration.cutover(max_drop=1)  # the gate runs, but the quality of a fake model is irrelevant


def start_and_roll_back(deployments, **change):
    """Backfill the new vector of each collection, cut over to it, and roll back."""
    run_step(deployments, lambda migration: migration.run(**change))
    run_step(deployments, lambda migration: migration.run(**change))  # for writes that began before the migration
    run_step(deployments, run_cutover)
    run_step(deployments, vecpact.Migration.rollback)
    check_new_clients(deployments)


def migrate_collections(deployments, **change):
    start_and_roll_back(deployments, **change)

    # Half of the collections are cut over while the others, which share their model, still use the earlier vector.
    run_step(deployments[::2], run_cutover)
    wait_for_cycles([deployment.workload for deployment in deployments[1::2]])
    run_step(deployments[1::2], run_cutover)
    check_new_clients(deployments)
    run_step(deployments, vecpact.Migration.finish)
    check_new_clients(deployments)


def test_applications_keep_working_through_a_dimension_change_and_a_model_change(deploy_applications, model):
    new_model = FakeEmbedder(f"new{model.name}", model.contract.dimension)

    with deploy_applications([model, new_model]) as deployments:
        with run_workloads(deployments):
            migrate_collections(deployments, dim=64)
            for deployment in deployments:
                assert deployment.index.contract == model.truncate(64).contract
            migrate_collections(deployments, embedder=new_model)

        for deployment in deployments:
            deployment.check_collection(new_model)


def test_applications_that_name_their_collection_as_the_model_are_migrated_independently(deploy_applications, model):
    new_model = FakeEmbedder(f"new{model.name}", 160)

    with deploy_applications([model, new_model], is_model_named_by_collection=True) as deployments:
        migrated_deployments = deployments[1:]
        with run_workloads(deployments):
            start_and_roll_back(migrated_deployments, embedder=new_model)
            run_step(migrated_deployments, run_cutover)
            run_step(migrated_deployments, vecpact.Migration.finish)

        deployments[0].check_collection(model)
        for deployment in migrated_deployments:
            deployment.check_collection(new_model)
            # An application that states the size of its vectors needs the new one when it next starts.
            deployment.settings = replace(deployment.settings, dimension=new_model.contract.dimension)
        check_new_clients(deployments)
