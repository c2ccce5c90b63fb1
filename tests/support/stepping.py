"""An engine on an exported model, stepped by hand."""

from tokenizers import Tokenizer

from triptych_backend.engine.beams import BeamJob
from triptych_backend.engine.core import Engine
from triptych_backend.engine.generation import GenerationJob, GenerationOptions, Piece
from triptych_backend.engine.job import Prompt
from triptych_backend.runtime.loading import load_decoder
from triptych_contract.manifest import exports_in, read_manifest
from triptych_contract.settings import Settings


class Recorder:
    def __init__(self):
        self.results, self.errors, self.is_cancelled = [], [], False
        self.put, self.fail = self.results.append, self.errors.append

    def cancelled(self):
        return self.is_cancelled

    @property
    def ids(self):
        return Piece.join(self.results).token_ids


class Bench:
    def __init__(self, repository, **changes):
        settings = Settings(**changes)
        (name,) = exports_in(repository)
        manifest = read_manifest(repository, name)
        decoder = load_decoder(repository, manifest, settings)
        self.engine = Engine(decoder, settings, manifest.language.reads_source)
        self.start_id = manifest.language.decoder_start_id
        self.tokenizer = Tokenizer.from_file(str(repository / name / "1/tokenizer.json"))

    def generate(self, ids, count, rows=None, **options):
        options, recorder = GenerationOptions(count, stream=True, **options), Recorder()
        job = BeamJob if options.num_beams > 1 else GenerationJob
        self.engine.add(job(Prompt(ids, rows, self.start_id), options, self.tokenizer, recorder))
        return recorder

    def drain(self):
        while self.engine.busy:
            self.engine.step()
