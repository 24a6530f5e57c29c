# make demo [DATA=file] [LLM=spec]    train, replay, detect, rank hosts; OPTIONS='--label kind' passes on other options
# make demo LLM=auto                  the same with the recommended LLM, which is a download of 1.8 GB
# make demo CONSOLE=1                 the same, kept running with the console open in a browser
# make test [TESTS=pytest-arguments]  the tests, on Apache Kafka where Java and Maven exist
# make lint                           ruff, mypy and the import contract
# make install [EXTRAS=train,llm]     just the environment, in .venv

PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= train
TESTS ?=
OPTIONS :=
CONSOLE :=

comma := ,
hash := \#
installed = $(VENV)/installed-$(subst $(comma),+,$(1))
demo_options = $(if $(filter-out 0,$(CONSOLE)),--console )$(OPTIONS)
# A server's URL needs no extra, and so no compiler.
demo_extras = train$(if $(filter --console,$(demo_options)),$(comma)console)$(if $(filter-out http://% https://%,$(firstword $(LLM))),$(comma)llm)
# A variable as one shell word. zsh and sh leave the tilde in DATA=~/file for us to expand.
word_of = $(if $(filter ~/%,$(firstword $($(1)))),"$$HOME/$${$(1)$(hash)??}","$$$(1)")
test_extras = train,console,pcap,compare,grafana,dev$(if $(FLOWSIEVE_TEST_GGUF),$(comma)llm)

.PHONY: demo test lint install

demo: $(call installed,$(demo_extras))
	@$(VENV)/bin/flowsieve demo $(if $(DATA),--data $(call word_of,DATA)) $(if $(LLM),--llm $(call word_of,LLM)) $(demo_options)

test: $(call installed,$(test_extras))
	PATH="$(abspath $(VENV))/bin:$$PATH" scripts/test $(TESTS)

lint: $(call installed,$(test_extras))
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

install: $(call installed,$(EXTRAS))

$(VENV)/installed-%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("flowsieve needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing flowsieve[$(subst +,$(comma),$*)] in $(VENV)$(if $(findstring llm,$*),; compiling llama.cpp takes some minutes)" >&2
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[$(subst +,$(comma),$*)]'
	@touch $@
