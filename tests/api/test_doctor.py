"""The diagnosis of the installed packages."""

from vecpact.api import doctor


def test_extra_lacks_the_packages_of_the_extras_that_it_includes(monkeypatch):
    requirements = ['absent-package; extra == "serve"', 'vecpact[serve]; extra == "proxy"', 'numpy; extra == "proxy"']
    monkeypatch.setattr(doctor, "requires", lambda name: requirements)

    assert doctor._list_missing_packages("proxy") == ["absent-package"]
