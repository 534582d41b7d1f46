import numpy as np
import pytest
from tensorboardX.record_writer import RecordWriter

from sdm_jax.data.tfds.reading import FORMATS, list_records
from sdm_jax.errors import UserError
from tests.data.tfds.fakes import write_records

RECORDS = [np.random.default_rng(i).bytes(1000 + i) for i in range(3)]


def test_another_writers_tfrecords_are_read(tmp_path):
    writer = RecordWriter(str(tmp_path / "file"))
    for record in RECORDS:
        writer.write(record)
    writer.close()
    assert [read() for read in list_records(tmp_path / "file", "tfrecord")] == RECORDS


@pytest.mark.parametrize("file_format", FORMATS)
def test_damage_to_a_record_is_found_and_spares_the_others(tmp_path, file_format):
    path = write_records(tmp_path / "file", RECORDS, file_format)
    path.write_bytes(path.read_bytes().replace(RECORDS[1][500:508], bytes(8)))
    first, second, third = list_records(path, file_format)
    assert (third(), first()) == (RECORDS[2], RECORDS[0])
    with pytest.raises(UserError, match=f"{path}: .*damaged"):
        second()


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("kept", [5, 1500])
def test_a_cut_file_is_refused(tmp_path, file_format, kept):
    path = write_records(tmp_path / "file", RECORDS, file_format)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{path}: .*cut short"):
        [read() for read in list_records(path, file_format)]
