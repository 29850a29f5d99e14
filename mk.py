from tests import families,tiny
import pathlib
d=pathlib.Path('/tmp/review17/fam'); d.mkdir(exist_ok=True)
for n in families.VARIANTS:
    tiny.write(d/(n.replace(' ','_').replace(',','')+'.gguf'),*families.build(n))
